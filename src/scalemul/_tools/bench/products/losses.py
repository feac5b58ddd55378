"""Where the plain call loses time: to the best peer, and to the card's limit."""

from collections.abc import Mapping, Sequence

from scalemul._tools.bench.products.report import Case, Entry, Loss, Losses

CLOSE_TO_PEER = 0.95
FEW_TOKENS = 128  # up to which reading fewer bytes should always beat a dense weight


def losses(cases: Sequence[Case], entries: Mapping[str, Entry], is_weight_only: bool) -> Losses:
    timed = [case for case in cases if case["results"]["scalemul"]["status"] == "ok"]
    dense = [name for name, entry in entries.items() if entry.get("is_dense")]
    peers = [name for name, entry in entries.items() if not entry["ours"] and name not in dense]
    ranked = sorted((_loss(case, peers) for case in timed), key=_rank, reverse=True)
    to_peers = [loss["ratio"] for loss in ranked if "ratio" in loss]
    to_dense = [
        ratio
        for case in timed
        if is_weight_only and case["m"] <= FEW_TOKENS
        for name, ratio in case["results"]["scalemul"]["ratios"].items()
        if name in dense
    ]
    return Losses(
        cases=ranked,
        under_peer=(sum(ratio < CLOSE_TO_PEER for ratio in to_peers), len(to_peers)),
        under_dense=(sum(ratio < 1 for ratio in to_dense), len(to_dense)),
    )


def _loss(case: Case, peers: Sequence[str]) -> Loss:
    ours = case["results"]["scalemul"]
    loss = Loss(m=case["m"], n=case["n"], k=case["k"], kernel=ours["kernel"], us=ours["us"])
    if ratios := {name: ratio for name, ratio in ours["ratios"].items() if name in peers}:
        loss["peer"] = min(ratios, key=ratios.__getitem__)
        loss["ratio"] = ratios[loss["peer"]]
        loss["us_over_peer"] = ours["us"] - case["results"][loss["peer"]]["us"]
    if share := ours.get("share_of_limit"):
        loss["share_of_limit"], loss["us_over_limit"] = share, ours["us"] * (1 - share)
    return loss


def _rank(loss: Loss) -> tuple[bool, float]:
    """Cases that no peer ran come last, by their loss to the limit."""
    return "peer" in loss, loss.get("us_over_peer", loss.get("us_over_limit", 0))
