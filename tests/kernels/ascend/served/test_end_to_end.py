"""The client's end-to-end tests, unchanged, against this folder's server."""
# ruff: noqa: F403, F821

from tests.client.test_arithmetic import *
from tests.client.test_groups import *
from tests.client.test_optimizers import *
from tests.client.test_pooling import *
from tests.client.test_projections import *
from tests.client.test_rows import *
from tests.client.test_snapshots import *
from tests.client.test_writer import *

# There is one route here.
del test_rows_take_the_route_asked_for
# These are too large to interpret. The conformance suite has the first two's cases.
del test_no_update_to_a_repeated_row_is_dropped, test_bfloat16_sums_are_rounded_once
del test_a_split_batch_rounds_as_a_whole_one, test_a_step_too_large_for_one_message
del test_a_transform_of_more_rows_than_one_part_or_block_takes, test_more_bags_than_fit_one_reply
