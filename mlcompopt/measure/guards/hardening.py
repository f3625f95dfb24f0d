"""The guard for FORTIFY's checks, stack protectors, landing pads and signed return addresses."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Breach, Host, Pairing, symbols, title

_CHECKED = re.compile(r"__(?!v?[fd]?w?printf|v?syslog|v?asprintf|fdelt|longjmp)(\w+)_chk")
_ALIASES = re.compile(r"^(__aeabi_)?(mem(cpy|move|set|clr))[48]?$")
_PROTECTOR = frozenset(
    name + table
    for name in ("__stack_chk_fail", "__stack_chk_fail_local")
    for table in ("", "@plt")
)
_FEW_CHECKS = 3
_SIGNING = {"aarch64": ("3f2303d5", "7f2303d5"), "thumb": ("aff30d80", "aff31d80")}
_LANDING = {
    "x86-64": ("f30f1efa",),
    "x86": ("f30f1efb",),
    "aarch64": ("5f2403d5", "df2403d5", *_SIGNING["aarch64"]),
    "thumb": ("aff30f80", "aff30d80"),
}


def hardening(pair: Pairing) -> Iterator[Breach]:
    for feature in sorted(pair.old.hardening - pair.new.hardening):
        yield Breach(f"it turns {feature} off")
    yield from _fortify(pair)
    yield from _protectors(pair)
    yield from _marks(pair)


def _fortify(pair: Pairing) -> Iterator[Breach]:
    """A check needs the buffer and the copy in one function, so it is lost by inlining less.

    Inlining more can prove one unnecessary, and two equal calls can be merged.
    """
    old, new = pair.old, pair.new
    checks = {n for n, node in enumerate(old.nodes) if any(map(_CHECKED.fullmatch, node.names))}
    users = {user for check in checks for user in old.users[check]} - checks
    total = lost = 0
    for host in dict.fromkeys(h for user in sorted(users) for h in pair.heirs_of(user)):
        callees = pair.new_callees(host)
        before, own = _tally(old, pair.old_uses(host)), _calls(old, host.old, outlined=True)
        stayed, moved = _calls(new, host.new, outlined=True), _calls(new, callees)
        for name in [name for name in before if _CHECKED.fullmatch(name)]:
            plain = name[2:-4]
            # The checked `sprintf` is still called where it has no limit to check.
            blind = moved[name] if "printf" in name else 0
            kept, by_call = stayed[name] + moved[name] - blind, moved[plain] + blind
            gone, unchecked = before[name] - kept, stayed[plain] + by_call > before[plain]
            total, lost = total + before[name], lost + max(gone, 0) * unchecked
            by_itself = own[name] > kept and (unchecked or not kept)
            if gone > 0 and (by_call or by_itself):
                blamed = [each for each in callees if {plain, name} & _calls(new, [each]).keys()]
                yield Breach(
                    f"it loses FORTIFY's check of {plain} in {title(new, host.new[0])}",
                    symbols(new, *host.new, *(blamed or callees)),
                )
    if lost > max(_FEW_CHECKS, total / 2):
        yield Breach(f"it loses {lost} of FORTIFY's {total} checks")


def _calls(facts: BinaryFacts, nodes: Iterable[int], outlined: bool = False) -> Counter[str]:
    """With `outlined`, also those that an outliner has moved out of these nodes."""
    uses = Counter[int]()
    for node in nodes:
        if not any(map(_CHECKED.fullmatch, facts.nodes[node].names)):  # Its own copy is checked.
            uses.update(facts.nodes[node].uses)
    found = _tally(facts, uses)
    for target, count in uses.items() if outlined else ():
        if not facts.nodes[target].names:
            inner = _tally(facts, facts.nodes[target].uses)
            found.update({name: count * each for name, each in inner.items()})
    return found


def _tally(facts: BinaryFacts, uses: Counter[int]) -> Counter[str]:
    found = Counter[str]()
    for target, count in uses.items():
        found.update(dict.fromkeys(map(_usual_name, facts.nodes[target].names), count))
    return found


@functools.cache
def _usual_name(name: str) -> str:
    return _ALIASES.sub(r"\2", name).replace("memclr", "memset")


def _protectors(pair: Pairing) -> Iterator[Breach]:
    old, new = pair.old, pair.new
    failures = {node for key in _PROTECTOR for node in old.by_name.get(key, ())}
    for node in sorted({user for failure in failures for user in old.users[failure]} - failures):
        hosts: list[Host] = pair.heirs_of(node)
        hosts += [h for caller in pair.lost_callers(node) for h in pair.heirs_of(caller)]
        callees = [old.keys[each] for each in old.nodes[node].uses.keys() - failures]
        for host in dict.fromkeys(hosts):
            reached = pair.reached(host)
            # Once a callee is inlined, a variable whose address it took may need no protector.
            if reached.isdisjoint(_PROTECTOR) and all(keys & reached for keys in callees if keys):
                yield Breach(
                    f"it leaves the variables of {title(old, node)} without a stack protector",
                    symbols(old, node) | symbols(new, *host.new),
                )


def _marks(pair: Pairing) -> Iterator[Breach]:
    old, new = pair.old, pair.new
    for number, node in enumerate(old.nodes):
        pads, signs = _encodings(node.isa)
        has_pad, is_signed = node.code.startswith(pads), any(sign in node.code for sign in signs)
        for host in pair.hosts_of(number) if has_pad or is_signed else ():
            if len(host.old) > 1 or len(host.new) > 1:
                continue
            now, names = new.nodes[host.new[0]], symbols(new, *host.new)
            is_target = (node.address_taken and now.address_taken) or names & new.exported
            if has_pad and is_target and not now.code.startswith(pads + signs):
                yield Breach(f"it takes the landing pad from {title(old, number)}", names)
            returns = any(each < 0 or new.nodes[each].names for each in now.calls)
            if is_signed and returns and not any(s in now.code for s in signs) and now.frame:
                yield Breach(f"it leaves {title(old, number)}'s return address unsigned", names)


@functools.cache
def _encodings(isa: str) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
    pads, signs = _LANDING.get(isa, ()), _SIGNING.get(isa, ())
    return tuple(map(bytes.fromhex, pads)), tuple(map(bytes.fromhex, signs))
