"""What a call's arguments and Parsl's keywords declare. A real Parsl and run directory, and no jobs."""

import collections
import contextlib
import dataclasses
import functools
import os
import random
import zipfile
from concurrent.futures import Future
from pathlib import Path

import parsl
import pytest
from parsl.config import Config
from parsl.data_provider.files import File as ParslFile
from parsl.dataflow.dependency_resolvers import DependencyResolver
from parsl.dataflow.errors import DependencyError
from parsl.dataflow.memoization import id_for_memo

from campaign import BadInput, CampaignExecutor, Directory, File, Metrics, stage_app
from campaign.workflow import executor, observer
from tests.support.waiting import wait_for

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    held: object


@stage_app(outputs={"score": Metrics})
def parent():
    return "true"


@stage_app
def anything(*args, **kwargs):
    return "true"


@stage_app
def plain():
    return "true"


@pytest.fixture
def driver(project, monkeypatch):
    monkeypatch.setattr(executor, "reconcile", lambda *_: None)
    monkeypatch.setattr(observer.Observer, "_reconcile", lambda _: None)

    @contextlib.contextmanager
    def load(update=False, **config):
        ours = CampaignExecutor("demo", update=update)
        with parsl.load(Config(executors=[ours], initialize_logging=False, strategy="none", **config)):
            yield lambda name: wait_for(lambda: ours._own.get(name))[name]

    return load


def resolved(value):
    future = Future()
    future.set_result(value)
    return future


def nested(rng, leaf, depth):
    if depth == 0:
        return leaf
    inner = nested(rng, leaf, depth - 1)
    shapes = ([0, inner], (inner,), Pair("x", inner), {"a b": inner}, collections.OrderedDict(k=inner))
    return rng.choice(shapes)


@pytest.mark.parametrize("seed", range(4))
def test_futures_are_replaced_at_any_depth(driver, project, seed):
    seen = []

    @stage_app
    def reader(one, *more, **named):
        seen.append((one, more, named))
        return "true"

    def arguments(leaf):
        rng = random.Random(seed)
        one, more, named = (nested(rng, leaf, rng.randrange(4)) for _ in range(3))
        return one, (more, {leaf}), {"key": named, "keyed": {leaf: 1}}

    score = Metrics(project.dir / "artifacts" / "parent" / "score", "parent")
    with driver() as declared:
        for name, future, value in (("stage", parent(), score), ("app", resolved(5), 5)):
            one, more, named = arguments(future)
            reader(one, *more, **named, stage_name=name)
            assert [each.stage for each in declared(name).inputs.values()] == ["parent"] * 5 * (
                name == "stage"
            )
            assert repr(seen.pop()) == repr(arguments(value))


def test_inputs_are_named_by_the_way_to_them_and_after_may_nest(driver):
    with driver() as declared:
        first = parent()
        anything(model=first, models={"big": [first]}, inputs=[first], after=[[plain()]])
        assert set(declared("anything").inputs) == {"model", "models_big_0", "inputs_0"}
        assert declared("anything").after == ("plain",)
        with pytest.raises(BadInput, match="both be the input a_0"):
            anything(a=[first], a_0=first, stage_name="clash")


def test_an_app_is_no_future_and_the_best_of_a_sweep_is_no_text(driver):
    with driver():
        with pytest.raises(BadInput, match="an app in place of its future"):
            plain(after=[parent])
        with pytest.raises(BadInput, match="has no path"):
            f"cat {parent(after=None).best_by('parent.accuracy')}".split()


def test_a_future_in_an_unknown_holder_needs_a_resolver(driver):
    boxed = stage_app(lambda box: f"echo {box.held}")
    with driver(), pytest.raises(BadInput, match="in place of its result"):
        boxed(Box(resolved(5)), stage_name="boxed")
    gather, unwrap = functools.singledispatch(lambda _: []), functools.singledispatch(lambda value: value)
    gather.register(Box, lambda box: [box.held])
    unwrap.register(Box, lambda box: Box(box.held.result()))
    with driver(dependency_resolver=DependencyResolver(gather, unwrap)) as declared:
        boxed(Box(resolved(5)), stage_name="boxed")
        assert declared("boxed").command == "echo 5"


def test_a_failed_app_fails_the_stage_and_its_files_and_declares_nothing(driver, project):
    with driver():
        broken = parsl.python_app(lambda: 1 / 0)()
        stage = anything({"deep": [broken]}, outputs=[ParslFile("x")])
        assert isinstance(stage.exception(60), DependencyError)
        assert isinstance(stage.outputs[0].exception(60).__cause__, ZeroDivisionError)
    assert not project.state().plans.stages


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"num_nodes": "3"}, (3, 1)),
        ({"ranks_per_node": 4}, (2, 4)),
        ({"num_ranks": 6}, (2, 3)),
        ({"num_ranks": 6, "ranks_per_node": 2}, (3, 2)),
        ({"num_ranks": 6, "num_nodes": 1}, (1, 6)),
    ],
)
def test_a_resource_specification_sizes_the_stage(driver, given, size):
    with driver() as declared:
        stage_app(nodes=2, stage_name="s")(lambda: "echo $PARSL_NUM_RANKS")(
            parsl_resource_specification=given
        )
        assert (declared("s").nodes, declared("s").ranks_per_node) == size
        assert declared("s").env == {"PARSL_NUM_RANKS": str(size[0] * size[1])}


def test_what_cannot_be_honoured_is_refused_and_nothing_is_written(driver, project):
    remote, sized = ParslFile("https://127.0.0.1:1/x"), "parsl_resource_specification"
    Path("kept").write_text("old")
    cases = [
        (plain, {sized: {"priority": 1}}, "'priority'"),
        (plain, {sized: {"launcher_options": "-x"}}, "launcher_args"),
        (plain, {sized: {"num_nodes": 0}}, "num_nodes"),
        (plain, {sized: {"num_nodes": 2, "num_ranks": 3}}, "same number of ranks"),
        (plain, {sized: {"ranks_per_node": 4, "num_ranks": 3}}, "same number of ranks"),
        (plain, {sized: 2}, "mapping"),
        (stage_app(launch="once")(lambda: "$PARSL_MPI_PREFIX a"), {sized: {"num_nodes": 2}}, "no ranks"),
        (plain, {"walltime": 5}, "walltime"),
        (anything, {"walltime": 5}, "walltime"),
        (stage_app(lambda walltime=5: "true"), {}, "walltime"),
        (plain, {"stdout": 3}, "has to be a path"),
        (plain, {"stdout": ("kept", "r")}, "has to be a path"),
        (plain, {"stdout": ("kept", "x")}, "it exists"),
        (plain, {"stderr": "."}, "is a folder"),
        (plain, {"stderr": "kept/x"}, "is not a folder"),
        (plain, {"stdout": remote}, "cannot transfer"),
        (plain, {"outputs": [remote]}, "cannot transfer"),
        (stage_app(lambda inputs: f"cat {inputs[0]}"), {"inputs": [remote]}, "cannot transfer"),
        (plain, {"outputs": ["x"]}, "list of Parsl Files"),
        (stage_app(recipe="pretrain")(lambda: {}), {"outputs": [ParslFile("x")]}, "its own outputs"),
        (stage_app(cache=False)(lambda: "true"), {}, "cache=False"),
        (stage_app(nodez=1)(lambda: "true"), {"stdout": ("kept", "w")}, "nodez"),
    ]
    with driver():
        for app, keywords, words in cases:
            with pytest.raises(BadInput, match=words):
                app(stage_name="s", **keywords)
    assert not project.state().plans.stages
    assert Path("kept").read_text() == "old"


@pytest.mark.parametrize("given", [functools.partial(str, "true"), "train"])
def test_only_a_function_with_a_name_makes_an_app(given):
    with pytest.raises(BadInput, match="needs a function with a name"):
        stage_app(given)


def test_a_function_keeps_its_own_meaning_of_a_keyword(driver):
    @stage_app(cache=True)
    def own(inputs, outputs="results", stdout=True, walltime=60):
        return f"run {inputs.url} {outputs} {stdout} {walltime}"

    with driver() as declared:
        own(ParslFile("https://127.0.0.1:1/x"))
        stage = declared("own")
    assert (stage.command, stage.env, stage.outputs) == ("run https://127.0.0.1:1/x results True 60", {}, {})


def test_reattaching_truncates_nothing_and_an_automatic_name_is_no_change(driver):
    log, names = Path("my.out"), []
    log.write_text("old")
    for expected in ("", "the stage's"):
        with driver():
            names.append(plain(stdout=(log, "w"), stderr=parsl.AUTO_LOGNAME).stderr)
        assert log.read_text() == expected
        log.write_text("the stage's")
    assert names[0] != names[1]
    assert os.path.samefile(*names)


def test_a_driver_that_leaves_fails_its_futures_whatever_the_retries(driver):
    with driver(retries=2, retry_handler=lambda *_: 0):
        future = plain()
        wait_for(lambda: future.task_status() == "launched")
    assert isinstance(future.exception(60), observer.Detached)


def test_parsl_stages_an_ordinary_apps_remote_file(driver):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("a.txt", "zipped")
    with driver():
        read = parsl.python_app(lambda file: Path(file).read_text())
        assert read(ParslFile(f"zip:{Path.cwd()}/all.zip/a.txt")).result(60) == "zipped"


def test_an_artifact_that_was_not_committed_is_known_by_its_files(driver):
    Path("data").mkdir()
    Path("data/a").write_text("1")
    artifacts = [File("data/a"), Directory("data"), observer.Outputs(a=File("data/a"))]
    with driver():
        before = [id_for_memo(each) for each in artifacts]
        as_outputs = id_for_memo(artifacts, output_ref=True)
    assert before == [id_for_memo(each) for each in artifacts]
    Path("data/a").write_text("22")
    assert len({*before, *map(id_for_memo, artifacts)}) == 6
    assert as_outputs == id_for_memo(artifacts, output_ref=True)
