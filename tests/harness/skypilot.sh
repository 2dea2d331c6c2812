#!/usr/bin/env bash
# Builds what the tests of --fallback need, in build/skypilot: SkyPilot itself, and an image that already has
# all that SkyPilot would download into a pod, since the test cluster has no way out.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/skypilot version=0.14.3 ray=2.56.1
rm -rf "$out"
mkdir -p "$out"
python3 -m venv "$out/client"
"$out/client/bin/pip" install --quiet uv
uv=$out/client/bin/uv
"$uv" pip install --quiet --compile-bytecode --python "$out/client/bin/python" "skypilot[kubernetes]==$version"

mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -1)
packages=rsync,curl,wget,netcat-openbsd,gcc,patch,pciutils,openssh-server,python3,sudo,procps,fuse3
debootstrap --variant=minbase --include=$packages bookworm "$out/root" "$mirror" >"$out/debootstrap.log"
install -D "$uv" "$out/root/root/.local/bin/uv"
runtime=/root/skypilot-runtime
"$uv" venv --quiet --relocatable --python /usr/bin/python3 "$out/root$runtime"
"$uv" pip install --quiet --compile-bytecode --python "$out/root$runtime/bin/python" pip 'setuptools<70' \
  "skypilot[kubernetes,remote]==$version" "ray[default]==$ray"
tar -C "$out/root" --exclude ./var/cache/apt --exclude './dev/*' -cf "$out/layer.tar" .
rm -rf "$out/root"
