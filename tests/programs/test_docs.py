"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import device, rank, size

import commkit

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]


def examples_in(page):
    blocks = re.findall(r"```python example\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert blocks
    return "\n".join(blocks)


def run_after_set_up(source):
    names = {
        "torch": torch,
        "commkit": commkit,
        "rank": rank(),
        "ranks": size(),
        "device": device(),
    }
    exec(source, names)


@pytest.mark.parametrize("page", ["api", "fused-ops", "experts", "overlap"])
def test_a_pages_examples(ranks, page):
    ranks(2).run(run_after_set_up, examples_in(f"docs/{page}.md"))


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_whole_program(page, where, tmp_path):
    (program := tmp_path / "program.py").write_text(examples_in(page))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "COMMKIT_TIMEOUT": "60"}
    if where == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *rendezvous, program], env=env, check=True, timeout=300)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)
