"""Images in the shapes of those that renters use, from what real_images.sh has built."""

import os
import shutil
from pathlib import Path

from site_with_docker import INTERNET
from support import missing

BUILT = Path(__file__).parents[2] / "build/images"
INDEX = f"http://{INTERNET}:8000/index"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What each image's own Dockerfile sets, with the same kind of Python first on its PATH.
SHAPES = {
    "pytorch": [f"ENV PATH=/opt/conda/bin:{SYSTEM_PATH}", "WORKDIR /workspace", 'CMD ["/bin/bash"]'],
    "ngc": [
        "ENV PIP_CONSTRAINT=/etc/pip/constraint.txt",
        "WORKDIR /workspace",
        'ENTRYPOINT ["/opt/entrypoint.sh"]',
    ],
    "vllm": [
        f"ENV PATH=/opt/venv/bin:{SYSTEM_PATH} VIRTUAL_ENV=/opt/venv",
        "WORKDIR /workspace",
        'ENTRYPOINT ["python3", "-m", "http.server"]',
    ],
    "jupyter": [
        f"ENV PATH=/opt/conda/bin:{SYSTEM_PATH} HOME=/home/jovyan",
        "USER 1000",
        "WORKDIR /home/jovyan",
        'ENTRYPOINT ["tini", "-s", "-g", "--"]',
        'CMD ["jupyter", "lab", "--port=8888", "--IdentityProvider.token="]',
    ],
}


def import_layer(site, layer, name):
    if not (BUILT / "layer.tar").exists():
        missing("the real images are not built: run tests/harness/real_images.sh")
    site.api.timeout = 600
    site.api.import_image_from_file(str(BUILT / layer), name, "1", changes=[f"ENV PATH={SYSTEM_PATH}"])
    return f"{name}:1"


def import_shapes(site):
    container = site.api.create_container(import_layer(site, "layer.tar", "base"), ["true"])
    for name, changes in SHAPES.items():
        site.api.commit(container, name, "1", changes=["CMD []", *changes])
    site.api.remove_container(container)


def serve_index(site):
    """Serve the packages on the site's internet. Returns the address of a simple index of the wheels."""
    root = site.folder / "www/index"
    shutil.copytree(BUILT / "index", root, copy_function=lambda source, to: os.symlink(source, to))
    for wheel in (root / "wheels").iterdir():
        name = wheel.name.partition("-")[0].lower().replace("_", "-").replace(".", "-")
        (page := root / "simple" / name / "index.html").parent.mkdir(parents=True, exist_ok=True)
        page.write_text(f'<a href="../../wheels/{wheel.name}">{wheel.name}</a>')
    return f"{INDEX}/simple"
