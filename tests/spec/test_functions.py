import pytest

from campaign.spec.requests import warnings

SOURCE = """
raise SystemExit("checking must not run this")
from elsewhere import imported

def train(steps: int, out_dir, tag: str = "", *, lr: float | None = None, fast: bool = False, extra=1): ...
def anything(**settings): ...
def positional(x, /): ...
@decorator
def decorated(x): ...
"""
FILE = "stages: {a: {function: 'pkg.work:train', with: {steps: 3}, outputs: {out-dir: directory}}}"


@pytest.fixture(autouse=True)
def package(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").write_text("raise SystemExit")
    (tmp_path / "pkg/work.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("\ndef f(:\n")


def test_arguments_follow_annotations(load):
    stage = load(FILE, "a.with={steps: 1e3, tag: 1.10, lr: 1, fast: yes, extra: [no, 3e-4]}").stages["a"]
    assert stage.arguments == {"steps": 1000, "tag": "1.10", "lr": 1, "fast": True, "extra": ["no", 3e-4]}
    assert (stage.function, stage.launch) == ("pkg.work:train", "ranks")


@pytest.mark.parametrize(
    "function", ["pkg.work:anything", "pkg.work:decorated", "pkg.work:imported", "math:sqrt", "os.path:join"]
)
def test_what_cannot_be_told_is_accepted(load, function):
    assert load(FILE, f"a.function={function}").stages["a"].arguments == {"steps": 3}


def test_a_file_name_stands_for_its_module(load):
    assert load(FILE, "a.function=pkg/work.py:train").stages["a"].function == "pkg.work:train"


def test_the_stages_pythonpath_is_searched(refusal):
    assert "did you mean train?" in refusal(FILE, "a.env.PYTHONPATH=pkg", "a.function=work:trian")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("a.function=pkg.work.train", "did you mean pkg.work:train?"),
        ("a.function=pkg.wrok:train", "no module pkg.wrok"),
        ("a.function=broken:f", "broken.py:2 does not parse"),
        ("a.with.step=1", "did you mean steps?"),
        ("a.with.steps=many", "expected int"),
        ("a.with.lr=true", "expected float | None"),
        ("a.with.out_dir=x", "also an input or output"),
        ("a.with=null", "train() needs steps"),
        ("a.outputs=null", "train() needs out_dir"),
        ("a={function: 'pkg.work:positional', with: null}", "only by position"),
    ],
)
def test_refusals(refusal, override, cause):
    assert cause in refusal(FILE, override)


def test_another_python_may_have_the_module(load):
    plan = load(FILE, "site.python=/opt/python", "a.function=theirs:train")
    assert "theirs is not found on this machine" in warnings(plan)[0]
