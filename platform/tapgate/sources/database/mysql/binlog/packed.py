"""The binary forms of decimals and times, spelt as a SELECT spells them."""

import time

DIGIT_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)


def digit_groups(precision: int, scale: int) -> list[int]:
    whole = precision - scale
    return [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]


def decimal_size(precision: int, scale: int) -> int:
    return sum(DIGIT_BYTES[digits] for digits in digit_groups(precision, scale))


def decimal(precision: int, scale: int, data: bytes) -> bytes:
    """Read groups of nine digits, counted from the point. The top bit is flipped, and in a negative all are."""
    is_negative, left = data[0] < 0x80, 8 * len(data)
    bits = int.from_bytes(data) ^ (1 << left - 1) ^ ((1 << left) - 1 if is_negative else 0)
    number = 0
    for digits in digit_groups(precision, scale):
        left -= 8 * DIGIT_BYTES[digits]
        group, bits = divmod(bits, 1 << left)
        number = number * 10**digits + group
    text = b"%0*d" % (scale + 1, number)
    return (b"-" if is_negative and number else b"") + (text[:-scale] + b"." + text[-scale:] if scale else text)


def date(data: bytes) -> bytes:
    bits = int.from_bytes(data, "little")
    return b"%04d-%02d-%02d" % (bits >> 9, bits >> 5 & 15, bits & 31)


def datetime(digits: int, data: bytes) -> bytes:
    return day_and_clock(int.from_bytes(data[:5]) - (1 << 39)) + _fraction(digits, int.from_bytes(data[5:]))


def timestamp(digits: int, data: bytes) -> bytes:
    seconds, part = int.from_bytes(data[:4]), int.from_bytes(data[4:])
    fields = time.gmtime(seconds)[:6] if seconds or part else (0,) * 6
    return b"%04d-%02d-%02d %02d:%02d:%02d" % fields + _fraction(digits, part)


def duration(digits: int, data: bytes) -> bytes:
    """Spell a TIME. The fraction shares the sign, so the whole is one number."""
    signed = int.from_bytes(data) - (1 << 8 * len(data) - 1)
    bits, part = divmod(abs(signed), 1 << 8 * (len(data) - 3))
    return (b"-" if signed < 0 else b"") + clock(bits) + _fraction(digits, part)


def day_and_clock(bits: int) -> bytes:
    return b"%04d-%02d-%02d " % (*divmod(bits >> 22, 13), bits >> 17 & 31) + clock(bits & 0x1FFFF)


def clock(bits: int) -> bytes:
    return b"%02d:%02d:%02d" % (bits >> 12, bits >> 6 & 63, bits & 63)


def _fraction(digits: int, part: int) -> bytes:
    """Spell the fraction of a second, which is stored with an even number of digits."""
    return b".%0*d" % (digits, part // 10 if digits % 2 else part) if digits else b""
