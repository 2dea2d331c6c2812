"""Which files and variables an environment is built from."""

import pytest

from meshpeer.peer.buyer.job.recipe import make_recipe
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.protocol.errors import InputError

ALWAYS = {
    "train.py": "",
    "datasets/rows.csv": "",
    "lib/setup.py": "",
    "deps/base.txt": "-c pins.txt",
    "deps/pins.txt": "",
    "my libs/a/setup.py": "",
    "tools/needs.txt": "-r ../deps/pins.txt",
    "tools/prepare.py": "import helper\nglob('datasets/*.csv'), print('.', f'{a}/b')",
    "tools/helper.py": "",
}


async def recipe_of(tmp_path, files, **options):
    for path, text in (ALWAYS | files).items():
        (file := tmp_path / "job" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    disk = DiskFiles()
    uploaded = await disk.snapshot(tmp_path / "job", tmp_path / "store")
    spec = JobSpec(command=["true"], dir=str(tmp_path / "job"), **options)
    recipe = await make_recipe(disk, tmp_path / "store", spec, uploaded, None)
    return recipe, {entry.path.decode() for entry in recipe.files(uploaded.entries) if entry.kind == "file"}


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("datasets>=2  # as in train.py .\ntorch @ https://example.org/lib/torch.whl", set()),
        ("\ufeff-r deps/base.txt\r\n", {"deps/base.txt", "deps/pins.txt"}),
        ("--requirement=deps/base.txt\n-r requirements.txt", {"deps/base.txt", "deps/pins.txt"}),
        ("-e ./lib[fast]", {"lib/setup.py"}),
        ('-e "./my libs/a"', {"my libs/a/setup.py"}),
        ("./my libs/a", {"my libs/a/setup.py"}),
        ("-e lib", {"lib/setup.py"}),
        ("mine @ file:lib/ ; python_version > '3'", {"lib/setup.py"}),
        ("-e .", set(ALWAYS)),
        (".[dev]", set(ALWAYS)),
        ("../outside\n-r /etc/passwd", set()),
    ],
)
async def test_requirements_bring_what_they_include_and_their_local_packages(tmp_path, text, others):
    _, files = await recipe_of(tmp_path, {"requirements.txt": text}, requirements="requirements.txt")
    assert files == {"requirements.txt", *others}


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("pip install datasets  # for train.py", set()),
        ("pip install -r deps/base.txt", {"deps/base.txt", "deps/pins.txt"}),
        ("cd lib && make", {"lib/setup.py"}),
        ('pip install "$PWD/lib"', {"lib/setup.py"}),
        ("cat deps/*.txt *.py", {"deps/base.txt", "deps/pins.txt", "train.py"}),
        ("true && . first.sh", {"first.sh", "lib/setup.py"}),
        ('pip install "./my libs/a"', {"my libs/a/setup.py"}),
        ("python tools/prepare.py", {"tools/prepare.py", "tools/helper.py", "datasets/rows.csv"}),
        ("cd tools; pip install -r needs.txt", {"deps/pins.txt", *(p for p in ALWAYS if "tools/" in p)}),
        ("first.sh", {"first.sh", "lib/setup.py"}),
    ],
)
async def test_a_setup_script_brings_what_it_names(tmp_path, script, files):
    assert (await recipe_of(tmp_path, {"first.sh": "pip install ./lib"}, setup=script))[1] == files


@pytest.mark.parametrize(
    ("project", "others"),
    [
        ('[project]\ndependencies = ["datasets"]\ndynamic = ["version"]', set()),
        ('[project]\n[tool.uv.sources]\nmine = { path = "lib" }', {"lib/setup.py"}),
        ('[project]\n[tool.uv.workspace]\nmembers = ["my libs/*"]', {"my libs/a/setup.py"}),
        ("[tool.poetry.dependencies]", set(ALWAYS)),
    ],
)
async def test_a_project_brings_its_own_files_only_if_they_decide_its_needs(tmp_path, project, others):
    _, files = await recipe_of(tmp_path, {"pyproject.toml": project}, requirements="pyproject.toml")
    assert files == {"pyproject.toml", *others}


async def test_a_lock_that_lacks_a_dependency_is_refused(tmp_path):
    files = {
        "pyproject.toml": '[project]\ndependencies = ["Old_One>1", "new"]',
        "uv.lock": '[[package]]\nname = "old-one"',
    }
    with pytest.raises(InputError, match="lacks new"):
        await recipe_of(tmp_path, files, requirements="uv.lock")


async def test_a_damaged_project_is_named(tmp_path):
    with pytest.raises(InputError, match=r"pyproject\.toml is not valid TOML"):
        await recipe_of(tmp_path, {"pyproject.toml": "[project"}, requirements="pyproject.toml")


async def test_a_build_gets_only_the_variables_that_can_matter_to_it(tmp_path):
    env = dict.fromkeys(["LR", "MODEL", "PIP_INDEX_URL", "IN_FILE"], "x")
    files = {"fetch.py": "os.environ['IN_FILE']"}
    recipe, _ = await recipe_of(
        tmp_path, files, setup="python fetch.py $MODEL", env=env, secrets={"KEY": "a"}
    )
    assert set(recipe.environment(env | {"KEY": "a"})) == {"MODEL", "PIP_INDEX_URL", "IN_FILE", "KEY"}
    tag = recipe.tag(None, (), env | {"KEY": "a"})
    assert tag == recipe.tag(None, (), env | {"KEY": "b", "LR": "y"})
    assert tag != recipe.tag(None, (), env | {"MODEL": "y"})
    assert tag != recipe.model_copy(update={"owner": "bob"}).tag(None, (), env)
