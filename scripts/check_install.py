"""Install the committed project into a clean environment outside the checkout, and do its main jobs there.

    python scripts/check_install.py wheel sdist git lowest

`lowest` is the wheel with its extras, and each dependency at its lower bound. It downloads gigabytes, since the CPU
build of an old torch is not on PyPI.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
WAYS = ("wheel", "sdist", "git", "lowest")

RUN_FOLDER = """
import sys
sys.modules["tensorferry"] = None
sys.path.insert(0, sys.argv[1])
import model, numpy as np
data = np.load("digits/digits.npz")
logits = model.load()(data["test_images"])["logits"].detach().numpy()
np.testing.assert_allclose(logits, data["tensorflow_logits"], atol=1e-4)
"""
USE_LIBRARY = """
import importlib.util, torch, tensorferry
from tensorferry import debug, records
assert "site-packages" in tensorferry.__file__ and importlib.util.find_spec("tensorflow") is None
with records.RecordWriter("data.tfrecord.gz") as writer:
    for i in range(100):
        writer.write_example({"id": i})
assert [i for batch in records.RecordDataset("data.tfrecord.gz", 32) for i in batch["id"].tolist()] == list(range(100))
model = tensorferry.load("digits/saved_model")
with debug.watch(model) as trace:
    model(torch.ones(1, 8, 8, 1))
assert "<script" in trace.to_html()
"""
COMMANDS = (
    "convert digits/saved_model -o plain",
    "convert digits/saved_model -o fast --optimize",
    "inspect digits/saved_model",
    "weights digits/saved_model -o digits.safetensors",
    "verify digits/saved_model plain --replay recording.zip",
    "profile digits/saved_model -i 3 --emit-config calls.json",
    "bench calls.json -w 0 -i 1",
    "records check data.tfrecord.gz",
)


def run(*words: object, cwd: Path, status: int = 0) -> str:
    result = subprocess.run(list(map(str, words)), cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != status:
        sys.exit(f"{' '.join(map(str, words))}\nexited with {result.returncode}:\n{result.stdout}")
    return result.stdout


def lower_bounds() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Ray's bound is the version that the tests use, and it needs a newer pyarrow than we do.
    extras = [group for name, group in project["optional-dependencies"].items() if name != "ray"]
    groups = [project["dependencies"], *extras]
    return [requirement.replace(">=", "==") for group in groups for requirement in group if ">=" in requirement]


def requirements(way: str, folder: Path) -> list[object]:
    if way == "git":
        return [TORCH, f"git+{ROOT.as_uri()}"]
    run("git", "clone", ROOT, "clone", cwd=folder)
    # Without --sdist, the wheel is built from the sdist.
    run(sys.executable, "-m", "build", *["--sdist"] * (way == "sdist"), "--outdir", "dist", "clone", cwd=folder)
    shutil.rmtree(folder / "clone")
    (built,) = (folder / "dist").glob("*.tar.gz" if way == "sdist" else "*.whl")
    return [*(lower_bounds() if way == "lowest" else [TORCH]), built]


def check(way: str, folder: Path) -> None:
    wanted = requirements(way, folder)
    venv.create(folder / "env", with_pip=True)
    python, command = folder / "env/bin/python", folder / "env/bin/tensorferry"
    run(python, "-m", "pip", "install", "--no-compile", *wanted, cwd=folder)
    shutil.copytree(ROOT / "examples/digits", folder / "digits")
    shutil.copy(ROOT / "tests/samples/recording-1.zip", folder / "recording.zip")

    run(python, "-c", USE_LIBRARY, cwd=folder)
    for words in COMMANDS:
        run(command, *words.split(), cwd=folder)
    for converted in ("plain", "fast"):
        run(python, "-c", RUN_FOLDER, converted, cwd=folder)
    export = (command, "records", "export", "data.tfrecord.gz", "-o", "data.parquet")
    if way == "lowest":
        run(*export, cwd=folder)
    elif "pip install" not in run(*export, cwd=folder, status=2):
        sys.exit("A missing extra does not give its install command.")
    print(f"{way}: installs, and its jobs run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ways", nargs="+", choices=WAYS)
    for way in parser.parse_args().ways:
        with tempfile.TemporaryDirectory() as folder:
            check(way, Path(folder))


if __name__ == "__main__":
    main()
