"""Annotating a run at an address."""

import pytest
import toys
from interruptions import undisturbed
from storage.stores import RUN, result, train

import stoker
from stoker._remote.address import locate
from stoker._remote.copies import copy_runs
from stoker._reports.summary import summarize_folder

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def test_annotations_outlast_live_uploads_and_resumes_on_any_machine(store, move):
    log = train(RUN, 1)
    stoker.annotate(log.run_dir, tags="by-cache", values={"test/accuracy": 0.9})
    train(RUN, 2, toys.on(before_epoch=lambda _: stoker.annotate(RUN, tags="live")))
    move("other")
    stoker.annotate(RUN, note="moved")
    train(RUN, 3)
    opened = stoker.open_run(RUN)
    assert (opened.tags, opened.note) == (["by-cache", "live"], "moved")
    assert summarize_folder("", copy_runs(locate(RUN)))["scores"]["test/accuracy"]["last"] == 0.9
    stoker.annotate(RUN, remove_values="test/accuracy")
    assert result(RUN) == undisturbed("augmented", 3)
