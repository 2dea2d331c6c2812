#!/usr/bin/env bash
# Puts containerd 2 and runc in build/containerd/bin. Pods need them for user namespaces, and Debian 12's are too old.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/containerd
rm -rf "$out"
micromamba create --yes --quiet --prefix "$out" --channel conda-forge runc=1.4
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -1)
packages=$(curl -fsS "${mirror%/}/dists/forky/main/binary-$(dpkg --print-architecture)/Packages.xz" | xz -d |
  sed -n 's#^Filename: \(.*/containerd_.*\)#\1#p')
curl -fsS -o "$out/containerd.deb" "${mirror%/}/${packages##*$'\n'}"
dpkg --extract "$out/containerd.deb" "$out"
mv "$out"/usr/bin/* "$out/bin"
