"""The promises, stated on rows. Nothing here depends on the order in which the job met the records."""

from enum import IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import LATEST
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.prove.scanner import NOWHERE, Numbers
from dedup_transforms.kafka.prove.spool import Table


class Way(IntFlag):
    """The outputs that a topic stands for, or that a record could have taken."""

    UNIQUE = 1
    DUPLICATES = 2
    CONFLICTS = 4
    SUPERSEDED = 8
    LATE = 16
    INVALID = 32
    REPEATS = DUPLICATES | CONFLICTS | SUPERSEDED


class Originals(NamedTuple):
    ways: Numbers
    """Which kinds of repeat each row could be."""
    spots: Numbers
    """Where its original is in the unique topic."""
    earliest: Numbers
    """The first timestamp among the copies that could have kept its key remembered."""


def pair(wanted: Numbers, offered: Numbers) -> Numbers:
    """For each that is wanted, the position of an equal one, or NOWHERE. Each is taken once, in order."""
    own, order = _stable_order(wanted), _stable_order(offered)
    wanted, offered = wanted[own], offered[order]
    at = offered.searchsorted(wanted) + np.arange(len(wanted)) - wanted.searchsorted(wanted)
    is_found, found = at < offered.searchsorted(wanted, "right"), np.full(len(wanted), NOWHERE)
    found[own[is_found]] = order[at[is_found]]
    return found


def have_company(halves: Numbers) -> NDArray[np.bool_]:
    """Which of them occur more than once, and a few others. Most keys need no closer look."""
    ordered = np.sort(halves)
    buckets = np.zeros(1 << (16 * len(halves)).bit_length(), np.bool_)
    buckets[ordered[1:][ordered[1:] == ordered[:-1]] >> 20 & len(buckets) - 1] = True
    return buckets.take(halves >> 20 & len(buckets) - 1)


def find_doubles(emitted: Table, settings: Settings) -> tuple[Table, Table]:
    """The records of the unique topic that may not be there, each with the one that rules it out."""
    axis, reach = _axis(emitted, settings)
    order, same_key = _by_key(emitted, axis, emitted["out"])
    is_double = same_key & (np.diff(axis[order]) < reach)
    firsts, seconds = order[:-1][is_double], order[1:][is_double]
    if settings.keeps_latest:  # versions only rise, as far as one partition shows their order
        order, same_key = _by_key(emitted, emitted["out"])
        falls = same_key & (np.diff(emitted["out"][order] >> 48) == 0) & (np.diff(axis[order]) < 0)
        firsts, seconds = np.r_[firsts, order[:-1][falls]], np.r_[seconds, order[1:][falls]]
    is_swapped = emitted["out"][seconds] < emitted["out"][firsts]
    return emitted[np.where(is_swapped, firsts, seconds)], emitted[np.where(is_swapped, seconds, firsts)]


def find_originals(rows: Table, is_emitted: NDArray[np.bool_], settings: Settings) -> Originals:
    """Along its key's axis, a row's original is the nearest emitted one on either side, if it is in reach.

    With sliding expiry the reach runs on from copy to copy, so it ends only with a *chain* of them.
    """
    axis, reach = _axis(rows, settings)
    order, same_key = _by_key(rows, axis)
    rows, axis, is_emitted, at = rows[order], axis[order], is_emitted[order], np.arange(len(rows))
    key_starts, chain_starts = np.r_[True, ~same_key], np.r_[True, ~same_key | (np.diff(axis) >= reach)]
    chains, marked = chain_starts.cumsum() - 1, np.where(is_emitted, at, 0)
    ways, spots = np.zeros(len(rows), np.int64), np.full(len(rows), NOWHERE)
    if settings.keeps_latest:
        keys = key_starts.cumsum() - 1
        top = np.maximum.reduceat(marked, np.flatnonzero(key_starts))[keys]
        is_lower = is_emitted[top] & (keys[top] == keys) & (axis[top] > axis)
        ways[is_lower], spots[is_lower] = Way.SUPERSEDED, rows["out"][top[is_lower]]
    after = np.minimum.accumulate(np.where(is_emitted, at, at[-1])[::-1])[::-1]
    for near in (after, np.maximum.accumulate(marked)):
        matches = is_emitted[near] & (chains[near] == chains)
        matches &= settings.rules.sliding | (np.abs(axis[near] - axis) < reach)
        is_same = rows["digest"][near] == rows["digest"] if settings.rules.compares else True
        ways |= matches * np.where(is_same, Way.DUPLICATES, Way.CONFLICTS)
        spots[matches] = rows["out"][near[matches]]
    earliest = np.minimum.reduceat(rows["stamp"], np.flatnonzero(chain_starts))[chains]
    back = order.argsort()
    return Originals(ways[back], spots[back], earliest[back])


def _stable_order(labels: Numbers) -> Numbers:
    """Two quick sorts take half the time of a stable one."""
    order = labels.argsort()
    ranks = np.cumsum(np.diff(labels.take(order), prepend=0) != 0)
    stable: Numbers = np.sort(ranks << 32 | order) & 2**32 - 1
    return stable


def _axis(rows: Table, settings: Settings) -> tuple[Numbers, int]:
    """Two records of a key are copies if they are nearer on the axis than the reach."""
    if settings.keeps_latest:
        return np.unique(rows["version"], return_inverse=True)[1], 1
    return rows["time"], settings.rules.lifetime or 2 * LATEST


def _by_key(rows: Table, *then: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
    """Their order, and whether each in it but the first has the key of the one before."""
    order = np.lexsort((*then[::-1], rows["low"], rows["high"]))
    return order, (np.diff(rows["high"][order]) == 0) & (np.diff(rows["low"][order]) == 0)
