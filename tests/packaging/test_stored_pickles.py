"""What users pickled with a release. Never regenerate these files: add new ones for each release.

The `.txt` file lists the paths by which that release's pickles name its classes. The `.pt` file
holds its networks, losses and buffers, each with what it answered under `torch.manual_seed(0)`,
and the `.learners` file does the same for its learners.
"""

import pkgutil
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

STORED = Path(__file__).parent / "stored_pickles"


def plain(value):
    return value.to_dict() if isinstance(value, TensorDict) else value


@pytest.mark.parametrize("file", sorted(STORED.glob("*.txt")), ids=lambda file: file.stem)
def test_every_path_that_a_pickle_may_name_still_leads_to_its_class(file):
    for path in file.read_text().split():
        assert callable(pkgutil.resolve_name(path))


@pytest.mark.parametrize("file", sorted(STORED.glob("*.pt")), ids=lambda file: file.stem)
def test_pickled_networks_losses_and_buffers_answer_as_they_did(file):
    stored = torch.load(file, weights_only=False)
    for name, call in stored["calls"].items():
        given = call["input"] if call["batch"] is None else TensorDict(call["input"], call["batch"])
        torch.manual_seed(0)
        answer = plain(call["network"](given))
        assert_close(answer, call["output"], atol=1e-5, rtol=1e-4, msg=f"{name}: {{}}".format)
    for each in stored["buffers"].values():
        torch.manual_seed(0)
        assert_close(plain(each["buffer"].sample()), each["sample"])


@pytest.mark.parametrize("file", sorted(STORED.glob("*.learners")), ids=lambda file: file.stem)
def test_pickled_learners_go_on_learning(file):
    for stored in torch.load(file, weights_only=False).values():
        torch.manual_seed(0)
        metrics = stored["learner"].update(TensorDict(stored["batch"], [4, 16]))
        assert metrics == pytest.approx(stored["metrics"], rel=1e-3, abs=1e-5)
