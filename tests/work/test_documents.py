"""Grids, job files and the filling of commands."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshpeer.peer.buyer.template import Template
from meshpeer.sdk import InputError
from meshpeer.sdk.grids import read_grid
from meshpeer.sdk.options import submission

CLEAN = [{"name": "a, b", "lr": "0.5", "batch": "32"}, {"name": "café", "lr": "1.25", "batch": "1024"}]
USES = ["--lr={lr}", "{batch}"]


def saved(tmp_path, text, name="grid.csv"):
    (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.csv", 'name,lr,batch\n"a, b",0.5,32\ncafé,1.25,1024\n'),
        ("g.csv", '\ufeffname,lr,batch\r\n"a, b",0.5,32\r\n,,\r\ncafé,1.25,1024'),
        ("g.CSV", "sep=;\nname;lr;batch\na, b;0,5;32\ncafé;1,25;1\u00a0024\n"),
        ("g.csv", "Sweep, March;;\n\nname;lr;batch;;\na, b;0,5;32;;\ncafé;1,25;1024;;\n"),
        ("g.tsv", "name\tlr\tbatch\ra, b\t0.5\t32\rcafé\t1.25\t1024\r"),
        ("g.csv", ',name, lr , batch\n0, "a, b", 0.5, 32\n1, café, 1.25, 1024\n'),
        (
            "g.jsonl",
            '{"name":"a, b","lr":"0.5","batch":"32"}\n\n{"name":"café","lr":"1.25","batch":"1024"}\n',
        ),
        ("g.yaml", "- {name: 'a, b', lr: 0.5, batch: 32}\n- {name: café, lr: 1.25, batch: 1024}\n"),
    ],
)
def test_every_way_of_saving_a_grid_reads_the_same(tmp_path, name, text):
    assert read_grid(saved(tmp_path, text, name), USES) == CLEAN


def test_lists_are_crossed_and_yaml_keeps_what_was_typed(tmp_path):
    grid = read_grid(saved(tmp_path, "lr: [1e-3, 0.10]\nflag: [no, on]\nseed: 007\n", "g.yml"))
    assert [tuple(row.values()) for row in grid] == [
        (lr, flag, "007") for lr in ("1e-3", "0.10") for flag in ("no", "on")
    ]
    assert read_grid({"n": range(2), "name": "x"}) == [{"n": 0, "name": "x"}, {"n": 1, "name": "x"}]
    assert read_grid(saved(tmp_path, 'Title\nlayers\n"128,256"\n"64,128"\n'), ["{LAYERS}"])[1] == {
        "layers": "64,128"
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("g.csv", "lr;batch\n1;1,024\n", "line 2: batch is 1,024"),
        ("g.csv", "lr;batch\n0,5;1.024\n", "line 2: batch is 1.024"),
        ("g.csv", "lr,batch\n1,2\n0,5,32\n", "line 3 has 3 cells"),
        ("g.csv", "lr,batch\n1,2\nmade by Ann\n", "line 3 has one cell"),
        ("g.csv", "x,lr,batch\na,1,2\nTotal,1,2\n", "row of totals"),
        ("g.csv", "lr,batch\n(rate),(rows)\n1,2\n", "row of units"),
        ("g.csv", 'lr,batch\n"1,2\n3,4\n', "quotes"),
        ("g.csv", "lr,LR\n1,2\n", "two columns"),
        ("g.csv", "lr,batch\n", "no trials"),
        ("g.csv", "lr\n1\n".encode("utf-16"), "not UTF-8"),
        ("g.jsonl", '{"lr": 1}\n{lr: 2}\n', "line 2"),
        ("g.jsonl", "[" * 100_000, "too deeply"),
        ("g.yaml", "lr: [1]\nlr: [2]\n", "line 2: 'lr' is given twice"),
        ("g.yaml", "a: &a [" + "1," * 100 + "]\nb: *a\nc: *a\n", "1,000,000 trials"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_doubtful_grid_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read_grid(saved(tmp_path, text, name), USES)


@settings(max_examples=60)
@given(st.text(st.sampled_from("a $`'\"\\;&|<>(){}*?#!~\n=-é"), max_size=12))
def test_a_value_is_one_argument_even_in_a_shells_script(value):
    script = """# don't {x}
    printf '[%s]' {x} "<{x}>" 'it is # {x}' "it's" "$(printf %s. {x})" """
    command, env = Template(["sh", "-ec", script], {}, ["x"]).fill({"x": value})
    said = subprocess.check_output(command, env=os.environ | env, text=True)
    assert said == f"[{value}][<{value}>][it is # {value}][it's][{value}.]"
    assert Template(["p", "--x={x}"], {"X": "{x}"}, ["x"]).fill({"x": value}) == (
        ["p", f"--x={value}"],
        {"X": value},
    )


def test_other_braces_are_left_alone_and_a_typo_is_not():
    words = ["python", "-c", "print(f'{y}', {lr})", '{"a": {"b": 1}}', "${lr}", "{{lr}}"]
    assert Template(words, {}, ["lr"]).fill({"lr": 0.5})[0][2:] == ["print(f'{y}', 0.5)", *words[3:5], "{lr}"]
    assert Template(["bash", "-e", "go.sh", "-c", "{x}"], {}, ["x"]).fill({"x": "a b"})[0][-1] == "a b"
    assert Template(["bash", "-o", "pipefail", "-c", "{x}"], {}, ["x"]).fill({"x": "a b"})[1]
    with pytest.raises(InputError, match="--env NAME="):
        Template(["sh", "-c", "cat <<END\n{x}\nEND"], {}, ["x"]).fill({"x": "a b"})
    with pytest.raises(InputError, match="Did you mean batch"):
        Template(["train", "{bacth}"], {}, ["batch"])


JOB = """
Command: python train.py --name "a b"
image: pytorch/pytorch:2.10
gpus: h100:8
needs: {vram: 80 GB, CUDA: 12.10, nvlink: yes, ram: 256GiB, disk: 1TB, region: [EU, us-west]}
dir: code
inputs:
  data/a.bin: https://example.org/a?x=1
env: {SEED: 007, MODE: fast}
secrets: TOKEN
max-price: $2.50
budget: 40
timeout: 8h
"""


def test_a_job_file_is_read_as_typed_and_options_override_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    (tmp_path / "code").mkdir()
    options = {
        "file": saved(tmp_path, JOB, "job.yaml"),
        "budget": "5",
        "env": {"MODE": "slow"},
        "inputs": ["hf://a/b@v2"],
    }
    body = submission(None, options)
    assert body == {
        "id": body["id"],
        "command": ["python", "train.py", "--name", "a b"],
        "image": "pytorch/pytorch:2.10",
        "gpu": "h100:8",
        "vram_bytes": 80 * 10**9,
        "cuda": "12.10",
        "nvlink": True,
        "ram_bytes": 256 * 2**30,
        "disk_bytes": 10**12,
        "region": ["eu", "us-west"],
        "dir": str(tmp_path / "code"),
        "inputs": {"data/a.bin": "https://example.org/a?x=1", "b": "hf://a/b@v2"},
        "env": {"SEED": "007", "MODE": "slow"},
        "secrets": {"TOKEN": "t"},
        "max_price": 2_500_000,
        "budget": 5_000_000,
        "timeout_ms": 8 * 3_600_000,
    }
    assert submission(["ls"], options)["command"] == ["ls"]
    assert submission(None, {"file": saved(tmp_path, "command: a && b\n")})["command"] == [
        "sh",
        "-c",
        "a && b",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("command: x\nbudgte: 1", "Did you mean budget"),
        ("command: x\nbudget: 1\nBudget: 2", "given twice"),
        ("command: x\ntimeout: 8", "Give a unit"),
        ("command: x\nnodes: two", "whole number"),
        ("command: [a, {lr}]", "in quotes"),
        ("command: x\n\tgpu: h100", "line 2"),
        ("command: echo 'x", "closing quotation"),
        ("gpu: h100", "no COMMAND"),
        ("", "key: value"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        submission(None, {"file": saved(tmp_path, text, "job.yaml")})
