"""The two figures of a GPU that decide the layout of torch's noise, by the card's name."""

import difflib
import functools
import re
from typing import Any

from .. import _checks

# Most threads resident on an SM: {name: SMs}. A name that covers cards with different counts has
# them all, and is refused. Names match whole, since "RTX 4090 Laptop GPU" is no "RTX 4090".
_CARDS: dict[int, dict[str, int | tuple[int, ...]]] = {
    2048: {  # Kepler to Volta, and the large data-centre chips since.
        "K80": 13, "P4": 20, "P40": 30, "P100": 56, "V100": 80, "V100S": 80,
        "A100": 108, "H100": (114, 132), "H100 PCIe": 114, "H100 SXM": 132, "H100 NVL": 132,
        "H20": 78, "H200": 132, "B200": 148,
        "GTX 950M": 5, "GTX 1050": (5, 6), "GTX 1050 2GB": 5, "GTX 1050 3GB": 6,
        "GTX 1050 Ti": 6, "GTX 1060": (9, 10), "GTX 1060 3GB": 9, "GTX 1060 6GB": 10,
        "GTX 1070": (15, 16), "GTX 1070 Ti": 19, "GTX 1080": 20, "GTX 1080 Ti": 28,
        "TITAN X (Pascal)": 28, "TITAN Xp": 30, "TITAN V": 80, "Quadro P5000": 20,
    },
    1024: {  # Turing.
        "T4": 40, "TITAN RTX": 72, "Quadro RTX 6000": 72, "Quadro RTX 8000": 72,
        "Quadro RTX 5000": 48, "GTX 1650": (14, 16), "GTX 1660": 22, "GTX 1660 Ti": 24,
        "RTX 2060": (30, 34), "RTX 2060 6GB": 30, "RTX 2060 SUPER": 34, "RTX 2070": 36,
        "RTX 2070 SUPER": 40, "RTX 2080": 46, "RTX 2080 SUPER": 48, "RTX 2080 Ti": 68,
    },
    1536: {  # The other Ampere, Ada and Blackwell chips.
        "A10": 72, "A10G": 80, "A40": 84, "L4": 58, "L40": 142, "L40S": 142,
        "RTX A4000": 48, "RTX A5000": 64, "RTX A6000": 84, "RTX 6000 Ada": 142,
        "RTX 3050": (18, 20), "RTX 3050 6GB": 18, "RTX 3050 8GB": 20, "RTX 3060": 28,
        "RTX 3060 Ti": 38, "RTX 3070": 46, "RTX 3070 Ti": 48, "RTX 3080": (68, 70),
        "RTX 3080 10GB": 68, "RTX 3080 12GB": 70, "RTX 3080 Ti": 80, "RTX 3090": 82,
        "RTX 3090 Ti": 84, "RTX 4060": 24, "RTX 4060 Ti": 34, "RTX 4070": 46,
        "RTX 4070 SUPER": 56, "RTX 4070 Ti": 60, "RTX 4070 Ti SUPER": 66, "RTX 4080": 76,
        "RTX 4080 SUPER": 80, "RTX 4090": 128, "RTX 4090 D": 114, "RTX 5060": 30,
        "RTX 5060 Ti": 36, "RTX 5070": 48, "RTX 5070 Ti": 70, "RTX 5080": 84, "RTX 5090": 170,
        "RTX 3060 Laptop": 30, "RTX 3070 Laptop": 40, "RTX 3070 Ti Laptop": 46,
        "RTX 3080 Laptop": 48, "RTX 3080 Ti Laptop": 58, "RTX 4050 Laptop": 20,
        "RTX 4060 Laptop": 24, "RTX 4070 Laptop": 36, "RTX 4080 Laptop": 58,
        "RTX 4090 Laptop": 76,
    },
}  # fmt: skip
# What drivers and people add to a name, where it does not change the card's figures.
_FILLER = re.compile("nvidia|geforce|tesla|generation|gpu|[^a-z0-9]")
_SAME = {
    r"(p100|v100s?|a100|h200)(?:pcie|sxm\d?|dgxs|(?:12|16|32|40|80|141)gb)+": r"\1",
    r"h100(?:80gbhbm3|sxm5?(?:80gb)?)": "h100sxm",
    r"h100(?:80gbpcie|pcie80gb)": "h100pcie",
}


def _key(name: str) -> str:
    key = _FILLER.sub("", name.lower())
    for pattern, plain in _SAME.items():
        if match := re.fullmatch(pattern, key):
            return match.expand(plain)
    return key


@functools.cache
def _by_key() -> dict[str, tuple[str, int | tuple[int, ...], int]]:
    return {
        _key(name): (name, sms, threads)
        for threads, cards in _CARDS.items()
        for name, sms in cards.items()
    }


def figures(gpu: Any) -> tuple[int, int]:
    """(sm_count, max_threads_per_sm), from a name or from that pair."""
    if isinstance(gpu, tuple | list) and len(gpu) == 2:
        return (
            _checks.integer("gpu's sm_count", gpu[0], 1, 2**16),
            _checks.integer("gpu's max_threads_per_sm", gpu[1], 256, 2**15),
        )
    if not isinstance(gpu, str):
        raise TypeError(f"gpu must be a name or (sm_count, max_threads_per_sm); got {gpu!r}")
    cards, key = _by_key(), _key(gpu)
    _, sms, threads = cards.get(key, ("", (), 0))
    if isinstance(sms, int):
        return sms, threads
    near = [other for other in cards if key and key in other]
    near = near or difflib.get_close_matches(key, cards, n=5, cutoff=0.5)
    options = [repr(cards[other][0]) for other in near if isinstance(cards[other][1], int)][:8]
    options += [str((count, threads)) for count in sms]
    raise ValueError(
        f"gpu={gpu!r} is {'ambiguous' if sms else 'unknown'}"
        + (f" (near matches: {', '.join(options)})" if options else "")
        + ". Any card can be given as gpu=(sm_count, max_threads_per_sm), which are"
        " multi_processor_count and max_threads_per_multi_processor in"
        " torch.cuda.get_device_properties(0)"
    )
