"""The options and passes that the search tries, each with the percent that it usually saves.

The figures only order the trials. They come from the programs that the search was tuned on.
"""

import re

from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.protocols import Catalogue

# Each of these turns an optimisation off, or moves a limit or a cost that it goes by.
IR_OPTIONS = {
    "-enable-pre=false": 0.2,
    "-enable-load-pre=false": 0.15,
    "-enable-load-in-loop-pre=false": 0.02,
    "-enable-gvn-memdep=false": 0.04,
    "-inline-call-penalty=10": 0.15,
    "-inline-call-penalty=5": 0.03,
    "-inline-threshold=-5": 0.04,
    "-inline-threshold=15": 0.04,
    "-inline-threshold=25": 0.02,
    "-simplifycfg-max-small-block-size=0": 0.12,
    "-bonus-inst-threshold=0": 0.03,
    "-simplifycfg-branch-fold-threshold=0": 0.02,
    "-phi-node-folding-threshold=0": 0.02,
    "-two-entry-phi-node-folding-threshold=0": 0.02,
    "-jump-threading-threshold=1": 0.02,
    "-instcombine-code-sinking=false": 0.02,
    "-disable-lftr": 0.02,
    "-indvars-widen-indvars=false": 0.02,
    "-disable-licm-promotion": 0.01,
    "-slp-threshold=1000": 0.02,
    "-opt-disable=licm": 0.1,
    "-opt-disable=reassociate": 0.08,
    "-opt-disable=gvn": 0.02,
    "-opt-disable=indvars": 0.02,
    "-opt-disable=loop-rotate": 0.02,
    "-opt-disable=jump-threading": 0.08,
    "-opt-disable=argpromotion": 0.02,
}
CODE_OPTIONS = {
    "-disable-machine-licm": 0.5,
    "-disable-phi-elim-edge-splitting": 0.25,
    "-disable-lsr": 0.2,
    "-lsr-drop-solution": 0.1,
    "-lsr-insns-cost=true": 0.02,
    "-disable-block-placement": 0.15,
    "-optsize-jump-table-density=70": 0.1,
    "-optsize-jump-table-density=100": 0.03,
    "-min-jump-table-entries=16": 0.1,
    "-min-jump-table-entries=8": 0.04,
    "-min-jump-table-entries=32": 0.02,
    "-split-spill-mode=size": 0.06,
    "-twoaddr-reschedule=false": 0.04,
    "-regalloc-csr-first-time-cost=20": 0.03,
    "-regalloc-csr-first-time-cost=60": 0.02,
    "-tail-merge-size=2": 0.15,
    "-tail-merge-size=1": 0.02,
    "-tail-merge-threshold=1000": 0.01,
    "-consthoist-with-block-frequency=false": 0.04,
    "-disable-constant-hoisting": 0.01,
    "-disable-preheader-prot": 0.04,
    "-disable-machine-sink": 0.02,
    "-enable-andcmp-sinking=false": 0.03,
    "-disable-early-taildup": 0.02,
    "-disable-post-ra": 0.02,
    "-enable-shrink-wrap=false": 0.03,
    "-enable-misched=false": 0.02,
    "-min-bit-test-cmps=6": 0.01,
}
_BY_TARGET = {
    r"thumb|arm(?!64)": {
        "-ifcvt-limit=0": 0.03,
        "-arm-use-mulops=false": 0.03,
        "-arm-global-merge=false": 0.01,
    },
    r"thumb|arm|aarch64|riscv": {
        "-outliner-benefit-threshold=4": 0.01,
    },
    r"x86|i\d86": {
        "-x86-cmov-converter=false": 0.01,
        "-x86-disable-avoid-SFB": 0.02,
        "-no-x86-call-frame-opt": 0.01,
    },
}
EXPERIMENTAL = {
    "-enable-ipra": 0.8,
    "-attributor-enable=module": 0.3,
    "-arm-promote-constant": 0.2,
    "-enable-gvn-sink": 0.1,
    "-enable-gvn-hoist": 0.1,
    "-enable-machine-outliner=always": 0.05,
    "-pre-RA-sched=list-burr": 0.2,
    "-enable-newgvn": 0.02,
}
"""What LLVM leaves off."""

_USUAL = ("-enable-pre=false", "-disable-machine-licm", "-disable-phi-elim-edge-splitting")
_PIPELINES = {
    Kind.FULL: {
        "default<Oz>": 1.0,
        "default<Oz>,lto<Oz>": 0.15,
        "default<Oz>,default<Oz>": 0.1,
    },
    Kind.THIN: {"thinlto<Oz>": 0.5, "thinlto<Oz>,thinlto<Oz>": 0.1},
}
_RAW = ("-opt-bisect-limit=0", "-opt-bisect-verbose=false")
# With LTO, each of these leaves work from the compiles to the link, where the search has a say.
_DEFERRALS: dict[tuple[str, ...], float] = {
    _RAW: 0.2,
    ("-inline-threshold=-20000",): 0.8,
    ("-enable-pre=false", "-enable-load-pre=false"): 0.5,
    ("-opt-disable=licm", "-opt-disable=reassociate", "-opt-disable=indvars"): 0.4,
}
_PASSES = {
    "mergefunc": 0.1,
    "function(simplifycfg<hoist-common-insts;sink-common-insts>)": 0.05,
    "function(sink)": 0.05,
    "function(gvn,dse,adce)": 0.05,
    "deadargelim,globalopt,globaldce": 0.05,
    "function(sroa,early-cse<memssa>)": 0.03,
    "ipsccp,function(simplifycfg)": 0.03,
    "function(correlated-propagation,jump-threading,simplifycfg)": 0.03,
}
_ATTRIBUTES = {"no-jump-tables=true": 0.15}
_X86_ATTRIBUTES = {"tune-cpu=atom": 0.2, "tune-cpu=znver3": 0.1, "noimplicitfloat": 0.08}

_FOR_SPEED = {
    "-inline-threshold=500": 1.0,
    "-inline-threshold=1500": 0.5,
    "-unroll-threshold=600": 0.3,
    "-unroll-runtime": 0.3,
    "-jump-threading-threshold=24": 0.2,
    "-tail-dup-size=6": 0.2,
    "-tail-dup-placement-threshold=8": 0.3,
    "-phi-node-folding-threshold=6": 0.1,
    "-min-jump-table-entries=8": 0.1,
}
_PIPELINES_FOR_SPEED = {
    Kind.FULL: {"lto<O3>": 0.5, "default<O3>": 0.5},
    Kind.THIN: {"thinlto<O3>": 0.5},
}


def options_for(triple: str) -> dict[str, float]:
    options = IR_OPTIONS | CODE_OPTIONS
    for pattern, own in _BY_TARGET.items():
        options |= own if re.match(pattern, triple) else {}
    return options


def catalogue_for(kind: Kind, triple: str, for_speed: bool = False) -> Catalogue:
    options = options_for(triple) | (_FOR_SPEED if for_speed else {})
    pipelines = (_PIPELINES_FOR_SPEED if for_speed else _PIPELINES).get(kind, {})
    usual: dict[tuple[str, ...], float] = {} if for_speed else {_USUAL: 0.9}
    return Catalogue(
        options=usual | {(name,): gain for name, gain in options.items()},
        experimental=EXPERIMENTAL,
        pipelines=pipelines,
        prelink_options=_DEFERRALS if kind.has_lto and not for_speed else {},
        passes=_PASSES if kind.has_lto else {},
        function_options=_ATTRIBUTES | (_X86_ATTRIBUTES if triple.startswith("x86") else {}),
        late=options.keys() - IR_OPTIONS.keys() - _FOR_SPEED.keys(),
        slow={*_RAW, *(passes for passes in pipelines if "," in passes)},
    )
