"""Who donates after a restart in which a fault has cut the members' first exchange short."""

from types import SimpleNamespace

import pytest

from elastic_comm.errors import MismatchError
from elastic_comm.training.synchroniser import StateRow, _choose_donor

BLANK = StateRow(*[0] * len(StateRow._fields))
GROUP = SimpleNamespace(generation=SimpleNamespace(name="rank {}".format, context=str))


def test_a_member_without_state_may_be_as_far_ahead_as_a_snapshot_and_no_further():
    holder = BLANK._replace(holder=True, offered_loop=2)
    assert _choose_donor(GROUP, [BLANK._replace(loop=2), holder]) == 1
    with pytest.raises(MismatchError, match="rank 0 is at step 0 of loop 3"):
        _choose_donor(GROUP, [BLANK._replace(loop=3), holder])
