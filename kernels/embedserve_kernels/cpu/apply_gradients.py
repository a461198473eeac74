"""Applying gradients. Each row has one thread, which sums its gradients and takes its step."""

from torch import Tensor

from embedserve_kernels.backend import Rule
from embedserve_kernels.cpu.formats import FORMATS
from embedserve_kernels.cpu.indices import indices_of
from embedserve_kernels.cpu.optimizers import settings_of, step_rows
from embedserve_kernels.cpu.plan import work_bytes
from embedserve_kernels.cpu.pool_rows import address_of
from embedserve_kernels.cpu.threads import count_parts, run_parts
from embedserve_kernels.rounding import mix_seed


def apply_gradients_(
    target: Tensor,
    state: Tensor | None,
    indices: Tensor,
    gradients: Tensor,
    rule: Rule,
    *,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
    unique: bool = False,
    deterministic: bool = True,
    keys: Tensor | None = None,
) -> bool:
    count, width = indices.numel(), target.shape[1]
    if not count or not width:
        return False
    form, state_bytes = FORMATS[target.dtype], 4 * rule.state_width(width)
    settings, is_stochastic = settings_of(rule), rule.rounding == "stochastic"
    seed = mix_seed(int(rule.seed)) if is_stochastic else 0
    parts = count_parts(work_bytes(count, width * form.size_bytes + state_bytes))

    def apply_part(part: int) -> bool:
        tables = (target.data_ptr(), address_of(state), width, state_bytes)
        options = (gradients.element_size(), address_of(sources), address_of(scales))
        updates, share = (gradients.data_ptr(), *options), (part, parts, not unique)
        draws = (is_stochastic, address_of(keys), seed)
        return step_rows(form, tables, indices_of(indices), share, updates, settings, draws)

    return any(run_parts(apply_part, parts))
