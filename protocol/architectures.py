"""CPU architectures, under the names that container images use."""

_NAMES = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "x64": "amd64",
    "x86": "amd64",
    "aarch64": "arm64",
    "arm": "arm64",
}


def architecture(name: str) -> str:
    """Return the images' name for what `uname -m` prints, or for what a user types."""
    name = name.strip().lower().removeprefix("linux/")
    return _NAMES.get(name, name)
