"""Powers, trigonometry, rounding and the special functions."""

from tests.ops.table import FLOATS, Input, sample

ANY, POSITIVE, UNIT = Input((3, 37)), Input((3, 37), 0.5, 4), Input((3, 37), -0.95, 0.95)
FLOAT, WIDE = ["float32"], ["float32", "float64"]
DOMAINS = {
    ANY: "exp expm1 exp2 square sin cos atan sinh cosh asinh deg2rad rad2deg sinc erf erfc floor ceil trunc round frac",
    POSITIVE: "sqrt rsqrt log log2 log10 log1p lgamma",
    UNIT: "tan asin acos atanh erfinv",
    Input((3, 37), 1.1, 4): "acosh",
    Input((3, 37), 0.05, 0.95): "logit",
}


def named(name, *inputs, **options):
    return sample(name, lambda m, *tensors: getattr(m, name)(*tensors), *inputs, **options)


def powers(m, x):
    return [x**exponent for exponent in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.7)]


SAMPLES = [
    *(named(name, domain, dtypes=WIDE) for domain, names in DOMAINS.items() for name in names.split()),
    *(named(name, ANY, POSITIVE, dtypes=WIDE) for name in ("atan2", "hypot", "logaddexp", "logaddexp2", "xlogy")),
    named("digamma", Input((3, 37), -5, 30), dtypes=["float64", "float32"], order=1),
    named("float_power", POSITIVE, ANY, dtypes=FLOAT),
    named("ldexp", ANY, Input((37,), dtype="int64"), dtypes=FLOAT, order=0),
    sample("other_types", lambda m, x: (x.exp(), x.sqrt(), x.floor()), POSITIVE, dtypes=["int64", *FLOATS[2:]]),
    sample("pow_numbers", powers, POSITIVE, dtypes=WIDE),
    sample("pow_tensors", lambda m, x, y: x**y, POSITIVE, (37,), dtypes=WIDE),
    sample("pow_of_zero", lambda m, x, y: (x * 0) ** y.floor(), ANY, Input((37,), 0, 3), dtypes=FLOAT),
    sample("pow_of_number", lambda m, x: (2**x, m.pow(0.5, x)), ANY, dtypes=[*WIDE, "int64"]),
    sample("pow_integers", lambda m, x, y: (x**y, x**3, x**2.0), ANY, Input((37,), -3, 45), dtypes=["int64", "uint8"]),
    sample("pow_integer_exponents", lambda m, x, y: x**y, POSITIVE, Input((37,), 0, 4, "int64"), dtypes=FLOAT),
    sample("pow_negative_integer", lambda m, x: x**-1, ANY, dtypes=["int64"]),
    sample("xlogy_zero", lambda m, x, y: m.xlogy(x * 0, y), ANY, ANY, dtypes=FLOAT),
    sample("logit_eps", lambda m, x: x.logit(0.1), ANY, dtypes=WIDE),
    sample("round_halves", lambda m, x: (x.floor() + 0.5).round(), ANY, dtypes=FLOAT),
    sample("round_decimals", lambda m, x: (x.round(decimals=2), (x * 99).round(decimals=-1)), ANY, dtypes=WIDE),
]
