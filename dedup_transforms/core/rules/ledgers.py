"""The one place that knows both kinds of ledger."""

from dedup_transforms.core.rules.first import FirstLedger
from dedup_transforms.core.rules.latest import LatestLedger
from dedup_transforms.core.rules.ledger import Ledger
from dedup_transforms.core.rules.rules import Rules


def new_ledger(rules: Rules) -> Ledger:
    return LatestLedger(rules) if rules.keeps_latest else FirstLedger(rules)
