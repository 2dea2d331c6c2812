#!/usr/bin/env bash
# Builds what the tests of real images and benchmarks/environments.py need, in build/images:
#   layer.tar  Debian, with its own Python, a virtual environment, and conda with PyTorch and JupyterLab
#   slim.tar   Debian with Python alone
#   index/     wheels of PyTorch, transformers and what they need, and one package each for apt and conda
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/images root=$PWD/build/images/root
rm -rf "$out"
mkdir -p "$out/index/wheels"
pack() { tar -C "$root" --exclude ./var/cache/apt --exclude './dev/*' -cf "$out/$1.part" . && mv "$out/$1.part" "$out/$1"; }

python3 -m pip download --quiet --dest "$out/index/wheels" torch==2.13.0 \
  $(grep -E '^(transformers|accelerate|tokenizers)==' requirements/trainers.txt) pytest
(cd "$out/index" && apt-get download -qq hello && mv hello_*.deb hello.deb)

mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -1)
debootstrap --variant=minbase --include=python3-pip,python3-venv,python-is-python3,tini,curl \
  bookworm "$root" "$mirror" >"$out/debootstrap.log"
rm -r "$root"/usr/lib/python3*/EXTERNALLY-MANAGED "$root"/var/lib/apt/lists/* # as the makers of such images do
pack slim.tar

export CONDA_PKGS_DIRS=$out/conda-packages
micromamba create --yes --quiet --always-copy --prefix "$root/opt/conda" --relocate-prefix /opt/conda \
  --channel conda-forge python=3.11 conda pip jupyterlab
micromamba create --yes --quiet --download-only --no-deps --prefix "$out/unused" --channel conda-forge toolz
cp "$(find "$CONDA_PKGS_DIRS" -name 'toolz-*.conda' | head -1)" "$out/index"

cp -al "$out/index/wheels" "$root/wheels"
env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/opt/conda/bin chroot "$root" sh -ec '
  /opt/conda/bin/python -m pip install --quiet --root-user-action=ignore --no-index --find-links /wheels torch
  python3 -m pip install --quiet --root-user-action=ignore --no-index --find-links /wheels numpy typer
  python3 -m venv /opt/venv && /opt/venv/bin/pip install --quiet --no-index --find-links /wheels pytest
  useradd --create-home --uid 1000 --gid 100 jovyan && chown -R jovyan /opt/conda
  rm -rf /wheels /root/.cache /opt/conda/lib/python3.11/site-packages/torch/include
  mkdir /workspace /etc/pip && python3 -m pip freeze | grep ^numpy >/etc/pip/constraint.txt
  printf "#!/bin/bash\necho == Banner ==\nexec \"\$@\"\n" >/opt/entrypoint.sh && chmod +x /opt/entrypoint.sh
'
pack layer.tar
rm -rf "$root" "$out/unused" "$CONDA_PKGS_DIRS"
