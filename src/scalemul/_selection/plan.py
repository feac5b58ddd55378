"""Choosing a kernel and its configuration, and building it for a device."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from scalemul._errors import FormatError, KernelLoadError, NoKernelFoundError
from scalemul._qtensor import PREPARED, STANDARD
from scalemul._selection import registry, tuned_table
from scalemul._selection.layout_names import layout_name
from scalemul._selection.overrides import override_behind
from scalemul._selection.problem import Problem, with_packing
from scalemul._selection.restoring import restoring
from scalemul._selection.spec import KernelSpec, Launch
from scalemul._selection.traits import unmet_trait
from scalemul._targets.instruction import Instruction, why_no_tile_can_use

MAX_CACHED_PLANS = 4096


@dataclass(frozen=True)
class Plan:
    """A problem, the kernel that will run it, and that kernel's configuration and instruction."""

    problem: Problem
    spec: KernelSpec
    config: Any
    instruction: Instruction | None
    tuned: bool = False  # it comes from the card's tuned table
    # The roles whose operands each call first copies into the standard layout, which `problem` has.
    restored: tuple[str, ...] = ()
    _packed: Problem | None = field(default=None, repr=False)  # `problem` before that

    @property
    def kernel(self) -> str:
        return self.spec.name

    @property
    def _asked(self) -> Problem:
        """With the operands as the caller holds them, which other kernels and tables go by."""
        return self._packed or self.problem


def candidates_for(op: str, kernel: str | None) -> list[KernelSpec]:
    """Every kernel of the op, best first, or the one that was asked for."""
    specs = registry.kernels_for(op)
    candidates = [spec for spec in specs if kernel in (None, spec.name)]
    if not candidates:
        names = ", ".join(spec.name for spec in specs)
        asker = override_behind(kernel) or "kernel"
        lack = f", which {op} lacks" * (kernel in registry.kernel_names())
        raise NoKernelFoundError(f"{asker} is {kernel!r}{lack}; expected one of {names}")
    return candidates


def consider(spec: KernelSpec, problem: Problem) -> Plan | str:
    """The kernel's own plan, or why it has none. Every reason that users see comes from here."""
    if problem.signature not in spec.signatures:
        return f"does not take {problem.signature}"
    if problem.b.is_tiled and not spec._reads_tiles:
        return "does not read a preshuffled weight"
    restored = tuple(
        role
        for role in problem.OPERANDS
        if getattr(problem, role).packing != STANDARD and not spec._reads_packing(problem, role)
    )
    if not restored:
        return _consider_as_given(spec, problem)
    verdict = _consider_as_given(spec, with_packing(problem, STANDARD, *restored))
    if isinstance(verdict, str):
        return verdict
    return replace(verdict, restored=restored, _packed=problem)


def _consider_as_given(spec: KernelSpec, problem: Problem) -> Plan | str:
    if reason := unmet_trait(spec.traits, problem) or _why_not_the_instruction(problem):
        return reason
    if problem.batch_invariant and (not spec.batch_invariant or "max_m" in spec.traits):
        return "is not batch-invariant"
    if failure := registry.load_failure(spec, problem.target):
        return f"could not load: {failure}"
    try:
        with _faults_of_a_plugin(spec):
            objection: object = spec.rejects(problem)
            if objection is None or objection is False:  # as `m > 8 and "too many"` gives
                return _plan_with(spec, problem, spec.configure(problem))
            return objection if isinstance(objection, str) else f"its rejects gave {objection!r}"
    except KernelLoadError as error:
        _retire(spec, problem, error)
        return f"could not load: {error}"


def _why_not_the_instruction(problem: Problem) -> str | None:
    if problem.instruction is None:
        return None
    a, b = (problem.signature[role].element for role in "ab")
    reason = why_no_tile_can_use(problem.instruction, problem.target, a, b)
    return reason and f"{problem.instruction} {reason}"


def _plan_with(spec: KernelSpec, problem: Problem, config: Any, tuned: bool = False) -> Plan | str:
    instruction = spec.instruction(problem, config)
    if not isinstance(instruction, Instruction | None):
        raise FormatError(
            f"{spec.name}'s instruction gave {instruction!r}; expected what infer_instruction gives"
        )
    if problem.instruction is None or (instruction and instruction.family == problem.instruction):
        return Plan(problem, spec, config, instruction, tuned)
    runs = f"runs {instruction.family}" if instruction else "does not say which instruction it runs"
    return f"{runs}, and {problem.instruction} was asked for"


def plan_for(problem: Problem, kernel: str | None) -> Plan:
    registry.load_plugins()  # which forgets any choice that was made without them
    return _cached_plan_for(problem, kernel)


def fresh_plan_for(problem: Problem, kernel: str | None) -> Plan:
    specs, rejected = candidates_for(problem.op, kernel), {}
    for spec in specs:
        verdict = consider(spec, problem)
        if isinstance(verdict, Plan):
            plan = _faster_plan(problem, verdict, specs) or verdict
            return _measured_plan(problem, plan, specs) or plan
        rejected[spec.name] = verdict
    raise _refusal(problem, kernel, rejected)


_cached_plan_for = functools.lru_cache(maxsize=MAX_CACHED_PLANS)(fresh_plan_for)


def _faster_plan(problem: Problem, plan: Plan, specs: list[KernelSpec]) -> Plan | None:
    """No lead is worth a further copy of an operand."""
    name = plan.spec._yields_to(plan.problem)
    verdicts = (consider(spec, problem) for spec in specs if spec.name == name)
    rivals = (verdict for verdict in verdicts if isinstance(verdict, Plan))
    return next((rival for rival in rivals if set(rival.restored) <= set(plan.restored)), None)


def timings_serving(problem: Problem) -> list[tuned_table.Timing]:
    """A prepared weight with no entry takes the forward one's, of the kernels that need no copy."""
    # A table's keys describe no other op, and each of its entries is for a range of M.
    if problem.op != "matmul" or problem.batch_invariant:
        return []
    own = tuned_table.timings_for(problem)
    if own or layout_name(problem) != PREPARED:
        return own
    specs = registry.kernels_for(problem.op)
    readers = {spec.name for spec in specs if spec._reads_packing(problem, "b")}
    forward = with_packing(problem, STANDARD, "b")
    return [timing for timing in tuned_table.timings_for(forward) if timing.kernel in readers]


def _measured_plan(problem: Problem, untuned: Plan, specs: list[KernelSpec]) -> Plan | None:
    """A table that never met the kernel which would win, such as a newer plugin, has no say."""
    named = {spec.name: spec for spec in specs}
    timings = timings_serving(problem)
    if untuned.kernel not in (timing.kernel for timing in timings):
        return None
    for timing in timings:
        spec = named.get(timing.kernel)
        if spec is not None and isinstance(own := consider(spec, problem), Plan):
            with contextlib.suppress(KernelLoadError), _faults_of_a_plugin(spec):
                for config in tuned_table.offered_config(spec, own.problem, timing.config):
                    if isinstance(plan := _plan_with(spec, own.problem, config, tuned=True), Plan):
                        return replace(plan, restored=own.restored, _packed=own._packed)
        if timing.kernel == untuned.kernel:  # what is left measured slower than it
            break
    return None


def _refusal(problem: Problem, kernel: str | None, rejected: dict[str, str]) -> NoKernelFoundError:
    asker = override_behind(kernel)
    heading = f"no kernel for {problem}" + f", with {asker} asking for {kernel}" * bool(asker)
    lines = (f"  {name}: {reason}" for name, reason in rejected.items())
    return NoKernelFoundError("\n".join([heading, *lines]), rejected=rejected)


@functools.lru_cache(maxsize=MAX_CACHED_PLANS)
def build_launch(problem: Problem, kernel: str | None, device: torch.device) -> Launch:
    """Builds the best kernel that loads. One that does not load warns once and is passed over."""
    while True:
        plan = plan_for(problem, kernel)
        try:
            with _faults_of_a_plugin(plan.spec):
                return launch_of(plan, device)
        except KernelLoadError as error:
            if kernel is not None:
                raise _refusal(problem, kernel, {kernel: f"could not load: {error}"}) from error
            _retire(plan.spec, problem, error)


def launch_of(plan: Plan, device: torch.device) -> Launch:
    """It takes the operands as the caller holds them."""
    if not callable(launch := plan.spec.build(plan.problem, plan.config, device)):
        raise FormatError(f"{plan.kernel}'s build gave {launch!r}; expected a function")
    return restoring(launch, plan, device) if plan.restored else launch


registry.clear_on_change(_cached_plan_for.cache_clear)
registry.clear_on_change(build_launch.cache_clear)


@contextlib.contextmanager
def _faults_of_a_plugin(spec: KernelSpec) -> Iterator[None]:
    """A package that happens to be installed must not break calls that others can serve."""
    try:
        yield
    except Exception as error:
        if registry.plugin_of(spec) is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise KernelLoadError(f"{type(error).__name__}: {error}") from error


def _retire(spec: KernelSpec, problem: Problem, error: KernelLoadError) -> None:
    if registry.record_load_failure(spec, problem.target, str(error)):
        message = f"scalemul cannot load {spec.name}, so a slower kernel runs: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
