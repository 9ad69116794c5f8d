"""One launch on each of 1, 2 and 3 processes runs every scenario; the tests read what they saw."""

import math

import numpy as np
import pytest
import torch
from processes import launching
from processes.jobs import JOBS, Job, examples, network
from processes.scenarios import history
from sklearn.metrics import roc_auc_score
from torch.nn import functional
from torch.testing import assert_close

import stoker
from stoker._run.stored import FolderReader

pytestmark = pytest.mark.timeout(3 * launching.TIME_LIMIT)
on_any_count = pytest.mark.parametrize("count", [1, 2, 3])
on_several = pytest.mark.parametrize("count", [2, 3])

EVERYWHERE = [
    *JOBS,
    *("gan", "mixed_precision", "not_finite", "synchronised_batch_norm", "scores"),
    *("scores_through_ddp", "differing_keys", "own_steps_with_ddp", "voice", "relay"),
]
ON_SEVERAL = [*EVERYWHERE, "unseeded", "batch_norm", "collectives", "stops", "uneven_streams"]
SCENARIOS = {
    2: [
        *ON_SEVERAL,
        *("watched", "tuned", "timed_triggers", "distributed_sampler", "refusals"),
        *("quick_checkpoints", "stop_beside_a_large_save"),
        *("scoring_on_one_process", "scoring_after_the_others_left"),
    ],
    3: [*ON_SEVERAL, "resumed", "crash"],
    1: EVERYWHERE,
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    # The single rank is a new interpreter, as is its agent. The others are forks, to save time.
    return folder, {
        n: launching.launch(folder, n, names, forks=n > 1, imported=["torchmetrics"])
        for n, names in SCENARIOS.items()
    }


@pytest.fixture(scope="module")
def seen(launches):
    def read(name, count):
        try:
            return launching.results(launches[0], name, count)
        except FileNotFoundError:
            pytest.fail(launches[1][count][1], pytrace=False)

    return read


def assert_near(actual, expected, tolerance=1e-9):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same(actual, expected):
    assert_near(actual, expected, 0)


def assert_one_model(processes):
    for other in processes[1:]:
        assert_same(other["weights"], processes[0]["weights"])
        assert_same(other["history"], processes[0]["history"])


def assert_same_run(processes, expected, tolerance=1e-9):
    assert_one_model(processes)
    assert_near(processes[0]["weights"], expected["weights"], tolerance)
    assert_near(processes[0]["history"], expected["history"], max(tolerance, 1e-6))


def test_launches_end_cleanly(launches):
    for count in (1, 2):
        status, output = launches[1][count]
        assert status == 0, output


# Training


@on_any_count
@pytest.mark.parametrize("name", JOBS)
def test_training_equals_a_hand_written_loop(seen, name, count):
    torch.manual_seed(0)
    job = JOBS[name]()
    losses = job.train_by_hand()
    processes = seen(name, count)
    assert_near(processes[0]["weights"], job.model.state_dict())
    assert_near(list(processes[0]["history"]["batch/loss"].values()), losses)
    (alone,) = seen(name, 1)
    assert_same_run(processes, alone)
    assert all(one["status"] == alone["status"] for one in processes)


@on_several
def test_a_gan_with_two_optimizers(seen, count):
    assert_same_run(seen("gan", count), seen("gan", 1)[0])


@on_several
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(seen, precision, count):
    processes = [one[precision] for one in seen("mixed_precision", count)]
    assert_one_model(processes)
    alone = seen("mixed_precision", 1)[0][precision]
    assert_near(processes[0]["weights"], alone["weights"], 0.01)


@on_several
def test_unseeded_processes_share_weights_and_order_but_not_dropout(seen, count):
    processes = seen("unseeded", count)
    assert_one_model(processes)
    assert len({tuple(one["mask"]) for one in processes}) == count
    # Each epoch's last batch has one example, which the other processes load as a stand-in.
    epochs = [np.split(np.array(one["loaded"]), 2) for one in processes]
    for main, *others in zip(*epochs, strict=True):
        assert sorted([*main, *(i for other in others for i in other[:-1])]) == list(range(25))
    assert epochs[0][0].tolist() != epochs[0][1].tolist()


@on_any_count
@pytest.mark.parametrize(("fault", "named"), [("loss", "the loss"), ("buffer", "0.running_")])
def test_a_fault_on_one_process_is_undone_and_raised_on_all(seen, fault, named, count):
    for process in seen("not_finite", count):
        one = process[fault]
        assert one["error"].startswith("NonFiniteError: Step 2")
        assert named in one["error"]
        assert_same(one["weights"], one["before"])
        assert list(one["history"]["batch/loss"]) == [1]


@on_several
def test_batch_norm_on_cpus_warns_once_and_keeps_one_model(seen, count):
    processes = seen("batch_norm", count)
    assert_one_model(processes)
    (message,) = [message for one in processes for message in one["warned"]]
    assert "BatchNorm" in message


@on_several
def test_synchronised_batch_norm_sees_the_whole_batch_and_never_hangs(seen, count):
    processes = seen("synchronised_batch_norm", count)
    assert_same_run(
        [one["even"] for one in processes], seen("synchronised_batch_norm", 1)[0]["even"]
    )
    for case in processes[0]:
        assert_one_model([one[case] for one in processes])
        assert processes[0][case]["class"] is torch.nn.BatchNorm1d


@on_several
def test_an_algorithm_with_its_own_ddp_trains_and_is_warned(seen, count):
    processes = seen("own_steps_with_ddp", count)
    assert_same_run(processes, seen("own_steps_with_ddp", 1)[0])
    assert "divides evenly" in processes[0]["warned"][0]


@on_several
def test_a_step_takes_two_collectives_with_or_without_micro_batches(seen, count):
    assert seen("collectives", count) == [[20, 20]] * count  # the gradients and the vote


def test_the_doctor_and_monitors_change_no_bit(seen):
    for process in seen("watched", 2):
        assert_same(process["watched"]["weights"], process["plain"]["weights"])
        assert [message for message in process["warned"] if "BatchNorm" not in message] == []
    groups = {key.split("/")[0] for key in seen("watched", 2)[0]["watched"]["history"]}
    assert groups >= {"weights", "grads", "activations", "valid"}


def test_tuning_keeps_one_model(seen):
    assert_one_model(seen("tuned", 2))


# Scores


def truth(size):
    torch.manual_seed(0)
    inputs, targets = examples(size).tensors
    logits = network()(inputs).detach()
    accuracy = (logits.argmax(1) == targets).double().mean().item()
    loss = functional.cross_entropy(logits, targets).item()
    scores = {"loss": loss, "loss/nll": loss, "metric/accuracy": accuracy, "metric/f1": accuracy}
    scores["metric/median"] = float(np.median(logits[:, 0]))
    auroc = roc_auc_score(targets, logits.softmax(1), multi_class="ovr") if size > 1 else 0.0
    return scores | {"metric/auroc": auroc}, logits


@on_any_count
@pytest.mark.parametrize("size", [101, 1])
@pytest.mark.parametrize(
    "data", ["loader", "padding sampler", "stream", "own streams", "own lists", "Validation"]
)
def test_scores_count_each_example_once(seen, data, size, count):
    for process in seen("scores", count):
        assert process[size, data] == pytest.approx(truth(size)[0], abs=1e-6)


@on_any_count
@pytest.mark.parametrize("size", [101, 1])
def test_predict_gives_each_output_once_and_in_order(seen, size, count):
    logits = truth(size)[1]
    for process in seen("scores", count):
        for data in ("loader", "padding sampler", "stream"):
            assert_near(process[size, data, "outputs"], logits)
        for data in ("own streams", "own lists"):
            assert_near(process[size, data, "outputs"].sort(0).values, logits.sort(0).values)


@on_several
def test_scoring_a_ddp_wrapper_where_a_process_has_no_example(seen, count):
    assert_near(seen("scores_through_ddp", count), seen("scores_through_ddp", 1) * count)


@on_several
def test_keys_are_merged_by_name(seen, count):
    (alone,) = seen("differing_keys", 1)
    first = examples().tensors[0][:, 0]
    assert alone["train/metric/high"][4] == pytest.approx(first[first > 1].mean().item())
    assert_near(seen("differing_keys", count), [alone] * count)


def test_one_process_can_score_alone(seen):
    main = seen("scoring_on_one_process", 2)[0]
    for how in ("together", "local", "extension"):
        assert main[how] == pytest.approx(truth(101)[0], abs=1e-6)
    assert_near(main["outputs"], truth(101)[1])


def test_evaluate_on_the_main_process_only_says_what_is_wrong(seen):
    main = seen("scoring_after_the_others_left", 2)[0]
    assert "still waiting" in main["warned"]
    assert "ended without calling evaluate" in main["error"]
    assert "local=True" in main["error"]


# One voice


@on_several
def test_a_stop_that_all_ask_for_is_exact(seen, count):
    for process in seen("stops", count):
        assert process["all"] == [(step, "enough") for step in (1, 2, 4, 5)]
        assert process["built in"][0] == 6


@on_several
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("one", (3, "enough")),
        ("one, on an epoch's last batch", (4, "enough")),
        ("one, after an epoch", (8, "enough")),
        ("one, before training", (0, "enough")),
        ("signal", (3, "SystemExit: 143")),
    ],
)
def test_one_process_stops_all_at_the_same_step(seen, case, expected, count):
    assert [process[case] for process in seen("stops", count)] == [expected] * count


@on_several
def test_sigterm_to_one_process_leaves_a_checkpoint(seen, count):
    left, status, checkpoints = seen("stops", count)[0]["saved"]
    assert (left, status["state"]) == ("SystemExit: 143", "interrupted")
    assert checkpoints == ["step-00000003"]


def test_timed_triggers_fire_together_when_clocks_differ(seen):
    first, second = seen("timed_triggers", 2)
    assert first == second
    assert len(first) >= 2


@on_several
def test_one_process_prints_and_writes(seen, count):
    main, *others = seen("voice", count)
    (alone,) = seen("voice", 1)
    assert_same_run([main, *others], alone)
    assert "valid" in main["printed"]
    assert main["rows"] == alone["rows"]
    assert [(one["printed"], one["rows"]) for one in others] == [("", [])] * (count - 1)
    assert_same(history(stoker.open_run(main["folder"])), main["history"])


def test_an_error_on_one_process_ends_the_job_with_its_traceback(launches):
    status, output = launches[1][3]  # the others would go on for a million epochs
    assert status == 1
    assert "[rank2]: ZeroDivisionError: only here" in output
    assert stoker.open_run(launches[0] / "crash-on-3").status["state"] in ("failed", "dead")


# Data


@on_several
def test_streams_of_5_and_3_batches_end_with_the_shortest(seen, count):
    for processes in zip(*seen("uneven_streams", count), strict=True):
        assert_one_model(processes)
        assert [one["status"]["iterations_done"] for one in processes] == [6] * count
        assert "first of them runs out" in processes[0]["warned"][0]


def test_a_distributed_sampler_in_a_batch_sampler_gets_a_new_order(seen):
    first, second = seen("distributed_sampler", 2)
    assert first[:12] != first[12:]
    assert sorted(first[:12] + second[:12]) == sorted(first[12:] + second[12:]) == list(range(24))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("stream", "shard=False"),
        ("other stream", "different data"),
        ("other split", "different data"),
        ("other sampler", "different data"),
        ("ragged batch", "cannot be split"),
        ("own steps", "a model of its own"),
        ("folder", "file system that they share"),
    ],
)
def test_refusals_reach_every_process(seen, case, words):
    for process in seen("refusals", 2):
        assert words in process[case]


def test_padding_that_cannot_be_undone_is_named(seen):
    (message,) = seen("refusals", 2)[0]["padding"]
    assert "DistributedSampler" in message


# Resuming


def test_resume_on_three_processes_is_bit_exact(seen):
    for unbroken, resumed in seen("resumed", 3):
        assert resumed["status"]["iterations_done"] == 12
        assert resumed["status"]["resume_check"] == "exact"
        assert all(map(math.isfinite, resumed["history"]["batch/loss"].values()))
        assert_same_run([resumed], unbroken, 0)
        assert_same(resumed["history"], unbroken["history"])


def test_a_run_goes_on_at_the_same_batch_on_2_then_3_then_1_processes(seen):
    assert [seen("relay", n)[0]["status"]["iterations_done"] for n in (2, 3, 1)] == [3, 6, 8]
    torch.manual_seed(0)
    job = Job()
    losses = job.train_by_hand()
    (last,) = seen("relay", 1)
    assert_near(last["weights"], job.model.state_dict())
    assert_near(list(last["history"]["batch/loss"].values()), losses)


def test_background_checkpoints_without_frozen_weights(seen):
    for unbroken, resumed, refusal in seen("quick_checkpoints", 2):
        assert_same(resumed["weights"], unbroken["weights"])
        assert_same(resumed["history"], unbroken["history"])
        assert resumed["status"]["resume_check"] == "exact"
        assert "ResumeError" in refusal
        assert "`4.weight` is missing or different" in refusal


def test_one_process_asks_for_a_stop_at_a_large_checkpoint(seen):
    assert seen("stop_beside_a_large_save", 2) == ["finished"] * 2


@pytest.mark.slow
def test_two_agents_restart_after_a_kill_and_end_as_if_undisturbed(tmp_path):
    options = ["--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-id=job"]
    options += [f"--rdzv-endpoint=127.0.0.1:{launching.free_port()}"]
    with (
        launching.agent(tmp_path, ["killed"], *options, "--rdzv-conf=is_host=1") as first,
        launching.agent(tmp_path, ["killed"], *options, "--rdzv-conf=is_host=0") as second,
    ):
        for status, output in (first(), second()):
            assert status == 0, output
    assert (tmp_path / "has-died").exists()
    for undisturbed, restarted in launching.results(tmp_path, "killed", 2):
        assert_same(restarted["weights"], undisturbed["weights"])
        assert_same(restarted["history"], undisturbed["history"])
    starts = FolderReader(tmp_path / "killed-on-2").query("SELECT step FROM starts")
    assert [step for (step,) in starts] == [0, 5]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_with_batch_norm_train_as_one(tmp_path):
    for count in (1, 2):
        status, output = launching.launch(tmp_path, count, ["gpus"])
        assert status == 0, output
    ((alone, _),) = launching.results(tmp_path, "gpus", 1)
    for rank, (weights, gpu) in enumerate(launching.results(tmp_path, "gpus", 2)):
        assert gpu == rank
        assert_near(weights, alone, 1e-6)
