"""Heads fitted on simulated tuning rows, run as ONNX graphs, and judged on fresh rows."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semint.calibration.head import Training, fit_head
from semint.calibration.scoring.observe import Observed
from semint.export.editing import Examples, open_session, run_rows
from semint.export.head_graph import with_head
from semint.export.lint import lint
from semint.runtime import Factor
from semint.runtime.bundle.factors import BOX, SideInput
from semint.runtime.bundle.manifest import Manifest, Outputs, Preprocessing
from semint.runtime.bundle.promise import Promise
from semint.runtime.guarantee.intervals import Widener, on_scale

SEEDS = range(4)


def observed(truth, point, sides=0.0, activations=None, kind=None, inputs=None, clip=None):
    """Arrays are [n] or [n, K]. `sides` broadcasts to [n, 2, K], and `kind` is 0 for a picture as recorded."""
    n = len(truth)
    point = np.reshape(point, (n, -1))
    sides = np.broadcast_to(sides, (n, 2, point.shape[1]))
    kind = np.zeros(n, int) if kind is None else kind
    return Observed(
        truth=np.reshape(truth, (n, -1)),
        ends=np.stack([point - sides[:, 0], point, point + sides[:, 1]], 1).astype("f4"),
        summaries=np.zeros((n, 1)) if activations is None else activations,
        corruption=kind.astype(str),
        view=np.where(kind > 0, "varied", "recorded"),
        clip=np.arange(n) if clip is None else clip,
        excluded=np.zeros(n, bool),
        inputs=np.zeros((n, 0)) if inputs is None else inputs,
        recording=np.full(n, ""),
    )


class Fitted:
    """A head, on the end of a graph that passes a network's outputs through."""

    def __init__(self, tuning, labels, limits=(None, None), training=None, promise=None):
        labels = np.reshape(labels, (len(labels), -1))
        spans = zip(np.nanmin(labels, 0), np.nanmax(labels, 0), strict=True)
        sides = tuning.inputs.shape[1]
        manifest = Manifest(
            description="",
            preprocessing=Preprocessing(width=1, height=1, mask=False),
            outputs=Outputs(summary=tuning.summaries.shape[1]),
            networks={},
            factors=[Factor(name=f"f{k}", span=span, limits=limits) for k, span in enumerate(spans)],
            inputs=[SideInput(name=name, span=(0, 1)) for name in BOX[:sides]],
            corruptions=("clean",),
            promise=promise or Promise(source="data"),
        )
        self.head = fit_head(manifest, tuning, labels, 2000, training)
        self.factors = [fitted.factor for fitted in self.head.factors]
        self._width = 3 * labels.shape[1]
        row = f"float[batch,{self._width + manifest.outputs.summary}]"
        second = f", float[batch,{sides}] inputs" if sides else ""
        network = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 18]> g ({row} input {second}) => ({row} output) '
            "{ output = Identity(input) }"
        )
        self.graph = with_head(network, self.head, self._width + 1)
        lint("the head", self.graph)
        self._session = open_session(self.graph)

    def quantiles(self, rows):
        """[3, n, K]"""
        outputs = np.hstack([rows.ends.reshape(len(rows), -1), rows.summaries])
        (found,) = run_rows(self._session, Examples(np.float32(outputs), np.float32(rows.inputs)), len(rows))
        assert np.array_equal(found[:, -1], np.float32(rows.summaries[:, 0]))
        return found[:, : self._width].reshape(len(rows), 3, -1).swapaxes(0, 1)

    def lam(self, rows, missed=0.09):
        """[K]"""
        logs = np.array([factor.widening == "log" for factor in self.factors])
        lower, point, upper = on_scale(self.quantiles(rows), logs)
        errors = on_scale(rows.truth, logs) - point
        return np.quantile(np.maximum(errors / (upper - point), errors / (lower - point)), 1 - missed, axis=0)

    def widths(self, rows, lam=None):
        """[n, K]"""
        lower, upper = Widener(self.lam(rows) if lam is None else lam, Promise(), self.factors)(
            self.quantiles(rows)
        )
        return upper - lower


def memoriser(rng, n):
    """Each of n pictures as recorded, and degraded a little, much or wholly. The truth has a deviation of 1.

    The network's own spreads are a third of its errors on recorded pictures, and too wide beside that on the worst.
    """
    kind = np.r_[np.zeros(n, int), rng.integers(1, 4, n)]
    error = np.array([0.3, 0.35, 0.6, 0.98])[kind]
    point = rng.normal(size=2 * n) * np.sqrt(1 - error**2)
    own = np.array([0.17, 0.2, 0.6, 1.6])[kind] * rng.lognormal(0, 0.1, 2 * n)
    activations = np.eye(4, 12)[kind] + rng.normal(0, 0.2, (2 * n, 12))
    truth = point + error * rng.normal(size=2 * n)
    return observed(truth, point, own[:, None, None], activations, kind, clip=np.tile(np.arange(n), 2))


def test_clean_pictures_keep_their_width_and_hard_ones_stay_under_the_blind():
    costs = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        fitted = Fitted(memoriser(rng, 300), rng.normal(size=3000))
        fresh = memoriser(rng, 4000)
        recorded = fresh[fresh.view == "recorded"]
        lam = np.maximum(fitted.lam(recorded), fitted.lam(fresh[fresh.view == "varied"]))
        assert 0.85 < lam < 1.2
        assert fitted.widths(fresh[fresh.corruption == "3"], lam).mean() < 2 * 1.695
        costs.append(fitted.widths(recorded, lam).mean() / (2 * 1.695 * 0.3))
    assert np.mean(costs) < 1.06


def test_a_promise_for_each_corruption_balances_each():
    rng = np.random.default_rng(0)
    promise = Promise(source="data", per_corruption=True)
    fitted = Fitted(memoriser(rng, 1000), rng.normal(size=3000), promise=promise)
    fresh = memoriser(rng, 4000)
    lambdas = [fitted.lam(fresh[fresh.corruption == kind]) for kind in "0123"]
    assert max(lambdas) < 1.15 * lambdas[0]


def test_spreads_follow_the_noise_where_it_varies_and_cost_little_where_it_does_not():
    """The first factor's noise follows an activation, and the second's is constant. The model gives only points."""
    rng = np.random.default_rng(0)

    def rows(n):
        difficulty = rng.normal(size=(n, 1))
        point = 10 * rng.normal(size=(n, 2))
        activations = np.hstack([difficulty + 0.1 * rng.normal(size=(n, 20)), rng.normal(size=(n, 10))])
        return observed(
            point + rng.normal(size=(n, 2)) * np.exp(difficulty * [0.8, 0]), point, 0, activations
        )

    tuning = rows(800)
    tuning.truth[::7, 0] = np.nan
    fresh = rows(6000)
    constant = 2 * np.quantile(np.abs(fresh.truth - fresh.ends[:, 1]), 0.91, axis=0)
    varying, steady = Fitted(tuning, tuning.truth).widths(fresh).mean(0) / constant
    assert varying < 0.9 and steady < 1.04


def test_ten_clips_are_not_overfitted():
    """Rows of one clip share their look and part of their error, which a fit could memorise."""

    def rows(rng, clips):
        clip = np.repeat(np.arange(clips), 20)
        point = 5 * rng.normal(size=clips)[clip]
        truth = point + 0.7 * rng.normal(size=clips)[clip] + 0.7 * rng.normal(size=len(clip))
        return observed(truth, point, 0, rng.normal(size=(clips, 30))[clip], clip=clip)

    costs = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        fresh = rows(rng, 500)
        costs.append(Fitted(rows(rng, 10), fresh.truth).widths(fresh).mean() / (2 * 1.695 * 0.99))
    assert np.mean(costs) < 1.1


def test_each_factor_gets_the_scale_that_suits_it():
    """Both are positive. The first one's error is a share of its size, and the second's is not."""
    rng = np.random.default_rng(0)

    def rows(n):
        point = np.exp(rng.uniform(1.5, 5, (n, 2)))
        noise = rng.normal(size=(n, 2))
        return observed(np.c_[point[:, 0] * np.exp(0.1 * noise[:, 0]), point[:, 1] + noise[:, 1]], point)

    fresh = rows(4000)
    fitted = Fitted(rows(60), fresh.truth)
    assert [factor.widening for factor in fitted.factors] == ["log", "linear"]
    assert (np.abs(np.log(fitted.lam(fresh))) < 0.4).all()
    assert (fitted.quantiles(replace(fresh, ends=fresh.ends - 50))[..., 0] > 0).all()


@pytest.mark.parametrize("turning", [0.37, 0.6])
def test_tied_labels_leave_both_sides_something_to_scale(turning):
    rng = np.random.default_rng(0)
    truth = rng.choice([-1.0, 0, 1], 2000, p=[0.03, 0.97 - turning, turning])
    unsure = rng.random(2000) < 0.5
    point = np.where(unsure, truth.clip(0) * (rng.random(2000) < 0.5), truth)
    sides = np.c_[unsure & (point > 0), unsure & (point == 0)] + 1e-6
    rows = observed(truth, point, sides[..., None])
    fitted = Fitted(rows[np.arange(600)], truth, limits=(-1, 1))
    halves = np.diff(fitted.quantiles(rows), axis=0)
    assert halves.min() > 0.04 * halves.mean()
    assert fitted.widths(rows).mean() < 0.7  # the unsure half needs a width of 1


@pytest.mark.parametrize("informative", [True, False])
def test_a_box_corrects_the_point_only_if_it_tells_something(informative):
    rng = np.random.default_rng(0)

    def rows(n):
        boxes = rng.uniform([0.1, 0.3, 0.05, 0.05], [0.6, 0.5, 0.3, 0.4], (n, 4))
        height = boxes[:, 3] if informative else rng.uniform(0.05, 0.4, n)
        truth = 3 / height * rng.lognormal(0, 0.05, n)
        return observed(truth, truth * rng.lognormal(0, 0.3 if informative else 0.05, n), inputs=boxes)

    train = rows(120)
    fresh = rows(2000)
    fitted = Fitted(rows(60), train.truth, training=Training(train.truth, train.inputs, train.clip))
    point = fitted.quantiles(fresh)[1]
    if informative:
        assert np.std(np.log(point / fresh.truth)) < 0.07
    else:
        assert np.array_equal(point, fresh.ends[:, 1].clip(train.truth.min() / 2))
    assert np.isfinite(fitted.quantiles(replace(fresh, inputs=fresh.inputs * -1e30))).all()


def test_tensorrt_builds_a_head_with_both_scales_and_a_correction():
    pytest.importorskip("tensorrt_rtx")
    from semint.runtime.backends.gpu.plans import build_plan

    rng = np.random.default_rng(0)
    boxes = rng.uniform(0.05, 0.4, (100, 4))
    truth = np.c_[3 / boxes[:, 3] * rng.lognormal(0, 0.05, 100), rng.normal(size=100)]
    rows = observed(truth, truth * rng.lognormal(0, 0.3, (100, 2)), inputs=boxes)
    fitted = Fitted(rows, truth, training=Training(truth, boxes, rows.clip))
    assert {"Where", "Log"} <= {node.op_type for node in fitted.graph.graph.node}
    assert fitted.head.factors[0].correction
    profile = {"input": ((4, 7),) * 3, "inputs": ((4, 4),) * 3}
    assert build_plan("encoder.fp32.onnx", fitted.graph.SerializeToString(), [profile])


def test_spreads_that_are_right_already_lose_no_width():
    """The errors are uniform, so flattening the network's own spreads only loses."""

    def rows(rng, n):
        scale = rng.choice([0.02, 0.1, 0.5], n)
        point = rng.normal(size=n)
        truth = point + scale * rng.uniform(-1, 1, n)
        return observed(truth, point, scale[:, None, None], rng.normal(size=(n, 20)))

    costs = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        fresh = rows(rng, 4000)
        own = 0.91 * np.ptp(fresh.ends, axis=1).mean()
        costs.append(Fitted(rows(rng, 300), fresh.truth).widths(fresh).mean() / own)
    assert np.mean(costs) < 1.03


def test_a_factor_with_no_tuning_label_keeps_its_own_spreads():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(100, 2))
    rows = observed(labels * [1, np.nan], labels + 0.1, rng.uniform(0.1, 1, (100, 2, 2)))
    np.testing.assert_allclose(
        Fitted(rows, labels).quantiles(rows)[..., 1], rows.quantiles[..., 1], atol=1e-5
    )


@settings(max_examples=40)
@given(
    n=st.sampled_from([1, 2, 7, 40]),
    offset=st.sampled_from([0, 3, 1000]),
    unit=st.sampled_from([1e-6, 1, 1e9]),
    error=st.sampled_from([0, 0.1, 50]),
    own=st.sampled_from([-1, 0, 1]),
    tied=st.booleans(),
    limited=st.booleans(),
)
def test_any_tuning_rows_give_finite_ordered_quantiles(n, offset, unit, error, own, tied, limited):
    rng = np.random.default_rng(n)
    labels = unit * (offset + np.r_[np.zeros(200) if tied else rng.uniform(-1, 1, 200), -1, 1])
    point = labels[:n] + unit * error * rng.normal(size=n)
    rows = observed(labels[:n], point, own * unit, rng.normal(size=(n, 3)), np.arange(n) % 2)
    limits = (labels.min(), labels.max()) if limited else (None, None)
    lower, point, upper = Fitted(rows, labels, limits).quantiles(rows)
    assert np.isfinite([lower, upper]).all() and (lower < point).all() and (point < upper).all()
