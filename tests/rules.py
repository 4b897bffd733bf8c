"""The optimizer configs under test, and the formulas of those that torch lacks, in float64."""

import math

TORCH_RULES = [
    {"type": "sgd"},
    {"type": "sgd", "lr": 0.1, "weight_decay": 0.05, "maximize": True},
    {"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.05},
    {"type": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.3},
    {"type": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True},
    {"type": "adagrad"},
    {"type": "adagrad", "lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.05},
    {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1},
    {"type": "adam"},
    {"type": "adam", "lr": 0.1, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.05},
    {"type": "adam", "lr": 0.1, "betas": [0.8, 0.5], "amsgrad": True},
    {"type": "adamw"},
    {"type": "adamw", "lr": 0.1, "weight_decay": 0.3},
]


def plain_sum(w, grads):
    return [value + sum(g[k] for g in grads) for k, value in enumerate(w)]


def rowwise_adagrad(w, grads, lr, eps=1e-10):
    total = 0
    for g in grads:
        total += sum(x * x for x in g) / len(g)
        w = [value - lr * x / (math.sqrt(total) + eps) for value, x in zip(w, g, strict=True)]
    return w


def each_weight(rule):
    return lambda w, grads, **options: [
        rule(value, [g[k] for g in grads], **options) for k, value in enumerate(w)
    ]


@each_weight
def ftrl(w, grads, lr, beta, l1, l2):
    z = n = 0
    for g in grads:
        z += g - (math.sqrt(n + g * g) - math.sqrt(n)) / lr * w
        n += g * g
        w = 0 if abs(z) <= l1 else -(z - math.copysign(l1, z)) / ((beta + math.sqrt(n)) / lr + l2)
    return w


@each_weight
def adam_d2sum(w, grads, lr, momentum=0.99, rho=0.9999, eps=1e-8):
    d = s = m = 0
    for g in grads:
        d, s, m = rho * d + 1, rho * s + g * g, momentum * m + (1 - momentum) * g
        w -= lr * m * math.sqrt((d + eps * d) / (s + eps * d))
    return w


@each_weight
def summary(w, grads, decay=0.9999999):
    for g in grads:
        w = decay * w + g
    return w


def paddle_adagrad(w, grads, lr=0.05, initial_g2sum=3, accumulator="shared", weight_bounds=None):
    low, high = weight_bounds or (-math.inf, math.inf)
    sums = [0] * len(w)
    for g in grads:
        rates = [lr * math.sqrt(initial_g2sum / (initial_g2sum + total)) for total in sums]
        w = [min(max(v - rate * x, low), high) for v, rate, x in zip(w, rates, g, strict=True)]
        squares = [x * x for x in g]
        if accumulator == "shared":
            squares = [sum(squares) / len(g)] * len(g)
        if accumulator == "first_apart":
            squares[1:] = [sum(squares[1:]) / len(g[1:])] * len(g[1:])
        sums = [total + square for total, square in zip(sums, squares, strict=True)]
    return w


FORMULA_RULES = [
    ({"type": "paddle_adagrad", "lr": 0.5, "accumulator": "first_apart"}, paddle_adagrad),
    ({"type": "adam_d2sum", "lr": 0.5}, adam_d2sum),
    ({"type": "adam_d2sum", "lr": 0.5, "momentum": 0.5, "rho": 0.8, "eps": 0.1}, adam_d2sum),
    ({"type": "summary"}, summary),
    ({"type": "summary", "decay": 0.9}, summary),
    ({"type": "paddle_adagrad"}, paddle_adagrad),
    ({"type": "paddle_adagrad", "lr": 0.5, "accumulator": "per_element"}, paddle_adagrad),
    ({"type": "paddle_adagrad", "lr": 0.5, "weight_bounds": [-0.5, 0.7]}, paddle_adagrad),
    ({"type": "sum"}, plain_sum),
    ({"type": "rowwise_adagrad", "lr": 0.1}, rowwise_adagrad),
    ({"type": "rowwise_adagrad", "lr": 0.1, "eps": 0.5}, rowwise_adagrad),
    ({"type": "ftrl", "lr": 0.1, "beta": 1, "l1": 0, "l2": 0}, ftrl),
    ({"type": "ftrl", "lr": 0.5, "beta": 0.5, "l1": 1.5, "l2": 0.7}, ftrl),
]

ALL_RULES = TORCH_RULES + [config for config, _ in FORMULA_RULES]


def label(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else ""


def options(config):
    return {key: value for key, value in config.items() if key != "type"}
