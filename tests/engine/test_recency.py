from collections import OrderedDict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from embedserve.engine.index.recency import Recency

steps = st.tuples(
    st.sampled_from(["touch", "touch", "remove", "reload"]),
    st.lists(st.integers(1, 60), unique=True, max_size=50),
)


@given(st.lists(steps, max_size=12))
def test_slots_come_in_the_order_of_their_last_writes(script):
    recency, model = Recency(), OrderedDict()
    recency.grow(61)
    for time_ms, (action, chosen) in enumerate(script, 1):
        slots = np.array(chosen, np.int64)
        if action == "touch":
            recency.touch(slots, time_ms)
            model |= dict.fromkeys(chosen, time_ms)
            for slot in chosen:
                model.move_to_end(slot)
        elif action == "remove":
            recency.remove(slots)
            model = OrderedDict((slot, ms) for slot, ms in model.items() if slot not in chosen)
        elif model:
            live = np.array(sorted(model))
            stamps, recency = recency.stamps(live), Recency()
            recency.grow(61)
            recency.load(live, stamps)
        everything = recency.oldest(100, 0, 100).tolist()
        assert sorted(everything) == sorted(model)
        assert [model[slot] for slot in everything] == list(model.values())
        stale = {slot for slot, ms in model.items() if ms < time_ms - 1}
        assert set(recency.oldest(0, time_ms - 1, 100).tolist()) == stale
