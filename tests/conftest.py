import gc
import os
import shutil
import string
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import icl_lens
from icl_lens.cli.main import main
from icl_lens.memory import reuse_freed_memory
from icl_lens.models.decoder.architecture import Architecture
from icl_lens.models.decoder.transformer import Transformer
from icl_lens.reports.canvas import Plot
from icl_lens.sweeps import running
from icl_lens.sweeps.executors import Guarded
from icl_lens.tasks.functions.linear import Linear

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and so do the commands they start
torch.set_num_threads(1)
gc.set_threshold(100_000)  # by default, a tenth of the time goes on walking torch's objects
reuse_freed_memory()

TINY_RECIPE = """
[task]
kind = "linear"
n_dims = 2
[model]
n_points = 5
n_layers = 1
d_model = 16
n_heads = 2
[training]
steps = 40
log_every = 10
checkpoint_every = 10
"""


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="session")
def command():
    return str(Path(sys.executable).parent / "icl-lens")


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    return tmp_path / "tiny.toml"


@pytest.fixture(scope="session")
def small():
    """Makes a transformer with random weights."""

    def make(task=None, seed=0, **changes):
        arch = Architecture(**{"n_points": 7, "n_layers": 2, "d_model": 16, "n_heads": 2} | changes)
        return Transformer(arch, task or Linear(n_dims=3), "small", seed).requires_grad_(False)

    return make


@pytest.fixture(scope="session")
def bottleneck():
    return icl_lens.load("bottleneck-d4")


@dataclass
class Ran:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["icl-lens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return Ran(1, out, err + code) if isinstance(code, str) else Ran(code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def need():
    """Skips, visibly, where a program is absent. In CI that is a failure."""

    def check(*programs, root=False):
        missing = [name for name in programs if not shutil.which(name)]
        missing += ["root"] * (root and os.geteuid() != 0)
        if missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")

    return check


@pytest.fixture(scope="session")
def language_model_folder(tmp_path_factory):
    """A tiny random Llama, with one token for each character."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder, letters = tmp_path_factory.mktemp("hf") / "tiny-lm", ["?", *sorted(string.printable)]
    vocabulary = {letter: i for i, letter in enumerate(dict.fromkeys(letters))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=128, num_attention_heads=2, initializer_range=0.3, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def language_model(language_model_folder):
    return icl_lens.load(f"hf:{language_model_folder}")


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are drawn, but their files are left empty. Rendering would take most of the time."""
    monkeypatch.setattr(Plot, "render", lambda figure, kind: b"")


@pytest.fixture
def started(monkeypatch, unrendered):
    """Runs a sweep's jobs in this process, which is quicker, and notes their names."""
    names = []

    def run_here(jobs, resources):
        for name, job in jobs.items():
            names.append(name)
            yield name, Guarded(job, 1)()

    monkeypatch.setattr(running, "run_locally", run_here)
    return names
