"""What `--dir` sends to a host, and what stays behind. Every credential here is made at run time."""

import base64
import json
import os
import random
import shutil
import string
import subprocess
import time
from pathlib import Path

import certifi
import cryptography
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from eth_account import Account

from meshpeer.peer.transfer import out_folders
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.peer.transfer.out_folders import delivering
from meshpeer.peer.transfer.scan import Scan
from meshpeer.peer.transfer.upload_rules import UploadRules


@pytest.fixture(autouse=True)
def git_config(tmp_path, monkeypatch):
    """The user's global configuration, in place of this machine's."""
    path = tmp_path / "gitconfig"
    path.write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return path


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def repo(root):
    git(root, "init")
    return root


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


def put(folder, *names):
    write(folder, dict.fromkeys(names, "x"))


def write(folder, tree):
    for name, data in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def upload(folder, home=None, out=None):
    """The files that are sent, less the ignore files, and the notes."""
    manifest = Scan(folder, UploadRules(folder, home, out), {}).manifest()
    paths = {os.fsdecode(entry.path) for entry in manifest.entries if entry.kind != "folder"}
    return {path for path in paths if not path.endswith("ignore")}, list(manifest.left_out)


def named(notes):
    return [note.split()[0] for note in notes]


def letters(count, alphabet=string.ascii_letters):
    return "".join(random.Random(count).choices(alphabet, k=count))


def private_key(form=PrivateFormat.PKCS8):
    return Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, form, NoEncryption()).decode()


@pytest.fixture
def subfolder(repo, git_config, tmp_path):
    """A folder of a repository, with a file for each source of ignore rules."""
    write(tmp_path, {"global": "*.mine\n"})
    git_config.write_text(git_config.read_text() + f"[core]\nexcludesFile = {tmp_path / 'global'}\n")
    write(repo, {".gitignore": "*.log\n/sub/cache/\n", ".git/info/exclude": "notes.md\n"})
    put(repo / "sub", "train.py", "a.log", "cache/x", "notes.md", "deep/b.mine")
    return repo / "sub"


def test_a_subfolder_obeys_every_source_of_ignore_rules(subfolder):
    assert upload(subfolder) == ({"train.py"}, [])


def test_a_tracked_file_is_sent_whatever_pattern_matches_it(repo):
    write(repo, {".gitignore": "log*\nbuild/\n"})
    put(repo, "pkg/logging.py", "pkg/log.txt", "build/kept", "build/other")
    git(repo, "add", "--force", "pkg/logging.py", "build/kept")
    assert upload(repo) == ({"pkg/logging.py", "build/kept"}, [])
    assert upload(repo / "pkg") == ({"logging.py"}, [])


def test_git_is_asked_about_odd_names_and_crowded_folders(repo):
    odd = [":(top)a", ":!b", "line\nbreak", "*", "-n", "é", "back\\slash"]
    names = odd + [f"many/{'n' * 100}{number}" for number in range(1500)]
    write(repo, {".gitignore": "*.log\n"})
    put(repo, *names, *(name + ".log" for name in names))
    assert upload(repo) == (set(names), [])


def test_an_empty_folder_is_sent_unless_git_ignores_it(repo):
    write(repo, {".gitignore": "build/\n"})
    for name in ("build", "outputs"):
        (repo / name).mkdir()
    entries = Scan(repo, UploadRules(repo, None, None), {}).manifest().entries
    assert [entry.path for entry in entries] == [b".gitignore", b"outputs"]


def test_submodules_and_nested_repositories_have_their_own_rules(repo, tmp_path):
    library = tmp_path / "library"
    write(library, {".gitignore": "*.o\n", "kept.o": "x", "kept.log": "x"})
    git(library, "init")
    git(library, "add", "--force", ".")
    git(library, "commit", "-m", "First")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", library, "module")
    for clone in ("nested", "ignored"):
        git(repo, "clone", library, clone)
    write(repo, {".gitignore": "*.log\nignored/\n", "nested/.git/info/exclude": "mine\n"})
    put(repo, "module/new.o", "nested/new.o", "nested/mine", "other/a.log", "other/a.o")
    inner = {f"{folder}/kept.{suffix}" for folder in ("module", "nested") for suffix in ("o", "log")}
    assert upload(repo) == (inner | {".gitmodules", "other/a.o"}, [])


@pytest.mark.parametrize("has_git", [True, False])
def test_a_linked_working_tree_obeys_its_repository(repo, tmp_path, monkeypatch, has_git):
    git(repo, "commit", "--allow-empty", "-m", "First")
    git(repo, "worktree", "add", tmp_path / "linked")
    write(repo, {".git/info/exclude": "mine\n"})
    put(tmp_path / "linked", "mine", "train.py")
    if not has_git:
        monkeypatch.setenv("PATH", str(tmp_path))
    assert upload(tmp_path / "linked")[0] == {"train.py"}


@pytest.mark.parametrize(
    "ignoring",
    [
        {".gitignore": "*.log\nruns/\n"},
        {".gitignore": "*.log\nruns/**\n"},
        {".gitignore": "*.log\nruns/first/*\n!.gitkeep\n"},
        {".gitignore": "*\n*.log\n"},
        {".gitignore": "*.log\n", "runs/first/.gitignore": "*\n!.gitignore\n"},
    ],
)
def test_a_named_folder_is_sent_though_git_ignores_it_and_other_rules_still_apply(repo, ignoring):
    write(repo, ignoring)
    put(repo / "runs/first", ".gitkeep", "train.py", "deep/data", "a.log")
    assert upload(repo / "runs/first") == ({".gitkeep", "train.py", "deep/data"}, [])


def test_the_user_is_told_if_git_keeps_little_or_nothing(repo):
    write(repo, {".gitignore": "*\n"})
    put(repo, "sub/tracked", "sub/other")
    assert upload(repo) == (set(), ["the whole folder (git ignores what is in it)"])
    git(repo, "add", "--force", "sub/tracked")
    sent, (note,) = upload(repo / "sub")
    assert sent == {"tracked"}
    assert "a rule covers the whole folder" in note


def test_without_git_the_ignore_files_are_still_obeyed(subfolder, tmp_path, monkeypatch):
    write(tmp_path, {"config/git/ignore": "*.mine\n"})
    monkeypatch.setenv("PATH", str(tmp_path))
    sent, (note,) = upload(subfolder)
    assert sent == {"train.py"}
    assert "cannot run git" in note


def test_if_git_refuses_the_repository_the_ignore_files_are_still_obeyed(subfolder, repo):
    if os.geteuid() == 0:
        os.chown(repo, 12345, 12345)  # git does not trust another user's repository
    else:
        (repo / ".git/index").write_text("damaged")
    sent, (note,) = upload(subfolder)
    assert sent == {"train.py"}
    assert "git says: " in note


def test_git_runs_no_program_of_the_repository(repo, tmp_path):
    put(repo, "tracked", "untracked")
    git(repo, "add", "tracked")
    for hook in ("monitor", "post-index-change"):
        write(repo, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n"})
        (repo / ".git/hooks" / hook).chmod(0o755)
    git(repo, "config", "core.fsmonitor", repo / ".git/hooks/monitor")
    assert upload(repo) == ({"tracked", "untracked"}, [])
    assert not (tmp_path / "ran").exists()
    git(repo, "status")
    assert (tmp_path / "ran").exists()


def test_variables_of_another_repository_are_not_obeyed(subfolder, tmp_path, monkeypatch):
    git(tmp_path, "init", "other")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    assert upload(subfolder) == ({"train.py"}, [])


def test_a_repository_around_the_home_does_not_apply_to_a_browsers_upload(repo):
    write(repo, {".gitignore": "*.csv\n"})
    folder = repo / "home/uploads/job"
    write(folder, {".gitignore": "*.log\n", ".git/HEAD": "", "a.csv": "x", "a.log": "x"})
    assert upload(folder, repo / "home") == ({"a.csv"}, [])


@pytest.mark.parametrize("in_repository", [True, False])
def test_meshignore_wins(root, in_repository):
    write(root, {".gitignore": "data/\n*.log\n", "sub/.gitignore": "*.bin\n!*.md\n"})
    write(root, {".meshignore": "!data/\n!model.bin\n*.md\n"})
    put(root, "data/deep/set", "data/a.log", "b.log", "sub/model.bin", "sub/other.bin", "sub/tracked.md")
    if in_repository:
        git(root, "init")
        git(root, "add", "sub/tracked.md")
    assert upload(root) == ({"data/deep/set", "data/a.log", "sub/model.bin"}, [])


@pytest.mark.parametrize("in_repository", [True, False])
def test_a_line_that_is_no_pattern_does_not_fail_the_job(root, in_repository):
    write(root, {".gitignore": "build\\\n!\n[z-a]\n*.log\n", ".meshignore": "cache\\\r\n!\r\n"})
    put(root, "build/x", "cache/x", "a.log")
    if in_repository:
        git(root, "init")
    assert upload(root) == ({"build/x"}, [])


def test_ignore_files_outside_a_repository(root):
    write(root, {".gitignore": b"\xef\xbb\xbf*.log\r\n!keep.log\r\n\r\n/build/\r\n"})
    write(root, {"sub/.gitignore": "/y\n!x.log\n"})
    put(root, "a.log", "keep.log", "build/x", "sub/build/x", "sub/x.log", "sub/y", "y")
    assert upload(root) == ({"keep.log", "sub/build/x", "sub/x.log", "y"}, [])


def test_meshpeers_home_is_never_sent(root):
    write(root, {".meshignore": "!home/\n", "home/state.db": "x"})
    assert upload(root, root / "home") == (set(), ["home (meshpeer's own keys and state)"])


def test_virtual_environments_stay_behind_unless_tracked_or_listed(root):
    put(root, ".env/pyvenv.cfg", "deep/conda/conda-meta/history", "venv/code.py")
    put(root, "fixture/pyvenv.cfg", "listed/pyvenv.cfg")
    write(root, {".meshignore": "!listed/\n!deep/\n"})
    sent, notes = upload(root)
    assert sent == {"venv/code.py", "listed/pyvenv.cfg"}
    assert named(notes) == [".env", "deep/conda", "fixture"]
    assert all("a virtual environment" in note for note in notes)
    git(root, "init")
    git(root, "add", "fixture")
    assert upload(root)[0] == sent | {"fixture/pyvenv.cfg"}


def deliver(home, out, *names):
    with delivering(home, out, os.urandom(6).hex()):
        put(out, *names)
    time.sleep(0.02)  # until the clock that stamps files has passed the delivery's end


def test_earlier_outputs_stay_behind(root, home):
    put(root, "train.py")
    deliver(home, root / "runs/first", "model.pt")
    deliver(home, root / "runs/first", "deep/log")
    sent, notes = upload(root, home, root / "runs/second")
    assert (sent, named(notes)) == ({"train.py"}, ["runs/first"])
    assert upload(root, home, root / "runs/first") == ({"train.py"}, [])
    assert upload(root / "runs/first", home) == ({"model.pt", "deep/log"}, [])
    write(root, {".meshignore": "!runs/first/\n"})
    assert upload(root, home) == ({"train.py", "runs/first/model.pt", "runs/first/deep/log"}, [])


def test_the_users_own_files_among_outputs_are_sent(root, home):
    out = root / "data"
    put(out, "raw/before.csv")
    assert upload(root, home, out)[0] == {"data/raw/before.csv"}
    deliver(home, out, "model.pt", "raw/scores.csv")
    put(out, "plot.py")
    own = {"data/raw/before.csv", "data/plot.py"}
    assert upload(root, home, out)[0] == own
    deliver(home, out, "second.pt")
    assert upload(root, home)[0] == own


def test_outputs_delivered_to_the_folder_itself_hide_nothing(root, home):
    put(root, "train.py")
    deliver(home, root, "model.pt")
    put(root, "next.py")
    assert upload(root, home, root) == ({"train.py", "model.pt", "next.py"}, [])


def test_tracked_outputs_are_sent(repo, home):
    deliver(home, repo / "out", "model.pt", "scores.csv")
    git(repo, "add", "out/scores.csv")
    assert upload(repo, home)[0] == {"out/scores.csv"}


def test_a_folder_that_was_made_again_is_the_users(root, home):
    deliver(home, root / "out", "model.pt")
    shutil.rmtree(root / "out")
    put(root, "out/model.pt")
    assert upload(root, home) == ({"out/model.pt"}, [])


def test_a_download_in_progress_is_not_taken_for_the_users_files(root, home, monkeypatch):
    monkeypatch.setattr(out_folders, "MAX_OWN_FILES", 1)
    put(root / "out/.meshpeer-scratch", "a", "b")
    deliver(home, root / "out", "model.pt")
    assert upload(root, home)[0] == set()


def test_the_record_of_outputs_is_bounded_and_may_be_damaged(root, home, monkeypatch):
    monkeypatch.setattr(out_folders, "MAX_RECORDS", 3)
    monkeypatch.setattr(out_folders, "MAX_OWN_FILES", 2)
    put(root / "crowded", "a", "b", "c")
    deliver(home, root / "crowded")
    assert not (home / out_folders.RECORDS).exists()
    for number in range(5):
        deliver(home, root / f"out{number}", "model.pt")
    records = list((home / out_folders.RECORDS).iterdir())
    assert len(records) == 3
    for record in records:
        record.write_text("{")
    assert len(upload(root, home)[0]) == 8


CREDENTIAL_NAMES = """
    secrets.yaml .streamlit/secrets.toml .docker/config.json .huggingface/token .cache/huggingface/token
    .pgpass .env_prod .ENV .env.local prod.env wallet.json id_rsa.bak ID_ED25519~ key.PEM a/b/c/d/tls.key.old
    Secrets.prod.YML secrets.bak.yaml wallet.json.1 .netrc.orig example.com.p12 credentials
"""
ORDINARY_NAMES = """
    secrets.py credentials.py token token.py tokenizer.json special_tokens_map.json config.json wallet.py
    .env.example example.env secrets.example.yaml id_rsa.pub credentials/__init__.py secrets/main.go
    secret_words.txt environment.yml keymap.json gym.env/core.py
"""


@pytest.mark.parametrize("name", [*CREDENTIAL_NAMES.split(), "kaggle (1).json"])
def test_a_credential_is_known_by_its_name(root, name):
    put(root, name)
    sent, (note,) = upload(root)
    assert not sent
    assert note.startswith(f"{name} (looks like a credential")


def credential_contents():
    key_id = "AKIA" + letters(16, string.ascii_uppercase + "234567")
    keystore = Account.encrypt(os.urandom(32), "password", kdf="pbkdf2", iterations=1)
    return {
        "key": private_key(),
        "settings.py": f"KEY = {private_key()!r}\n",
        "deploy": private_key(PrivateFormat.OpenSSH),
        "conf/gcp/service-account.json": json.dumps({"private_key": private_key()}),
        "a/b/c/d/e/login.py": f'login("hf_{letters(34)}")\n',
        "aws.ini": f"aws_access_key_id = {key_id}\naws_secret_access_key = {letters(40)}\n",
        "cluster.yaml": f"client-key-data: {base64.b64encode(private_key().encode()).decode()}\n",
        "powershell.txt": private_key().encode("utf-16"),
        "account": json.dumps(keystore),
        "registry.json": json.dumps({"auths": {"registry.example": {"auth": letters(40)}}}),
        "google.json": json.dumps({"refresh_token": "1//" + letters(100)}),
        "putty": f"PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\n{letters(48)}\n",
        "chain.pem": Path(certifi.where()).read_text() + private_key(),
        ".env.example": f"HF_TOKEN=hf_{letters(34)}\n",
    }


@pytest.mark.parametrize("name", credential_contents())
def test_a_credential_is_known_by_its_content(repo, name):
    write(repo, {name: credential_contents()[name]})
    git(repo, "add", ".")
    sent, notes = upload(repo)
    assert (sent, named(notes)) == (set(), [name])


def test_ordinary_files_are_not_taken_for_credentials(root):
    public_key = Ed25519PrivateKey.generate().public_key()
    contents = dict.fromkeys(ORDINARY_NAMES.split(), "x") | {
        "cacert.pem": Path(certifi.where()).read_bytes(),
        "public.key": public_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
        "check.py": 'if text.startswith("-----BEGIN PRIVATE KEY-----"):\n    password = input()\n',
        "wrap.py": (
            'HEAD = "-----BEGIN PRIVATE KEY-----"\n'
            "def wrap(body, width):\n    lines = textwrap.wrap(body, width)\n"
            '    return "".join([HEAD, *lines, "-----END PRIVATE KEY-----"])\n'
        ),
        "README.md": "Connect to postgres://admin:hunter2secret@db.internal/app\n",
    }
    write(root, contents)
    assert upload(root) == (set(contents), [])


def test_the_source_of_a_cryptography_library_is_sent_whole():
    sent, notes = upload(Path(cryptography.__file__).parent)
    assert "hazmat/primitives/serialization/ssh.py" in sent
    assert not [note for note in notes if "credential" in note]


def test_only_naming_a_credential_in_meshignore_sends_it(root):
    write(root, {".meshignore": "!data/\n!*.json\n!tls.pem\n!deep/key\n!.aws/\n", ".gitignore": "!.env\n"})
    write(
        root, dict.fromkeys(["tls.pem", "deep/key", ".aws/credentials", "data/key", "a.json"], private_key())
    )
    put(root, ".env", "data/.env", ".ssh/config")
    sent, notes = upload(root)
    assert sent == {"tls.pem", "deep/key", ".aws/credentials"}
    assert named(notes) == [".env", ".ssh", "a.json", "data/.env", "data/key"]


async def test_a_credential_that_was_once_allowed_is_judged_again(root, tmp_path, monkeypatch):
    monkeypatch.setattr("meshpeer.peer.transfer.scan.SETTLED_NS", -1)
    write(root, {"key": private_key(), ".meshignore": "!key\n"})
    files = DiskFiles()
    assert len((await files.snapshot(root, tmp_path / "store")).files) == 2
    (root / ".meshignore").unlink()
    for _ in range(2):
        manifest = await files.snapshot(root, tmp_path / "store")
        assert (manifest.entries, named(manifest.left_out)) == ((), ["key"])


def test_a_link_to_a_credential_is_left_out_with_it(root):
    write(root, {"key": private_key()})
    (root / "alias").symlink_to("key")
    sent, notes = upload(root)
    assert (sent, named(notes)) == (set(), ["key", "alias"])


def test_credentials_are_all_named_and_ahead_of_other_notes(root):
    keys = [f"z/{number}.pem" for number in range(200)]
    put(root, *keys)
    for number in range(40):
        (root / f"a{number}").symlink_to("/nowhere")
    notes = upload(root)[1]
    first = [note for note in notes if "credentials" in note]
    assert notes[: len(first)] == first
    assert [name for note in first for name in note.partition(" (")[0].split(", ")] == sorted(keys)
