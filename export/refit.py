"""Run a network over the tuning rows, fit its head there, and append that to its graph."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx

from ..calibration.head import Training, fit_head
from ..calibration.request import Request
from ..calibration.scoring.observe import Observed, draw, observe
from ..data.dataset import Role
from ..data.labelled import Labelled
from ..data.samples import RECORDED, Purpose, Sample
from ..runtime.backends.engines import usable_cpus
from ..runtime.backends.onnxruntime import SessionRunner, open_session
from ..runtime.bundle.folder import Bundle
from ..runtime.bundle.graphs import Graph, OutputLayout
from ..runtime.bundle.manifest import Outputs
from .head_graph import with_head

_ENOUGH_VARIED = 1000
_MOST_VIEWS = 6

log = logging.getLogger(__name__)


def tuning_rows(request: Request, network: onnx.ModelProto, outputs: Outputs) -> Observed:
    """What a `network` with these `outputs` gives on the tuning rows. Where they are few, each is degraded often."""
    manifest = request.manifest.model_copy(update={"outputs": outputs})
    source = Labelled.promised(manifest, request.split, request.seed)
    views = min(_ENOUGH_VARIED // len(request.split.rows_of(Role.TUNE)), _MOST_VIEWS)
    more = [replace(source, recorded=False, seed=request.seed + i) for i in range(1, views)]
    sources = [each for each in (source, *more) if each.count(Purpose.TUNING)]
    graph = Graph.of(manifest, "encoder", "onnxruntime", "fp32", 4)
    session = open_session(network.SerializeToString(), graph, usable_cpus(), "CPUExecutionProvider")
    with closing(SessionRunner(session, graph)) as runner:
        return observe(manifest, [runner], draw(sources, Purpose.TUNING, "Fitting the spreads"))[0]


def _training(samples: Sequence[Sample]) -> Training:
    recorded = [sample for sample in samples if sample.view == RECORDED]
    return Training(
        np.array([sample.truth for sample in recorded], float),
        np.array([sample.inputs for sample in recorded], float),
        np.unique([str(sample.clip) for sample in recorded], return_inverse=True)[1],
    )


def with_fitted_head(
    bundle: Bundle,
    request: Request,
    network: onnx.ModelProto,
    tuning: Observed,
    training: Sequence[Sample] = (),
) -> tuple[Bundle, onnx.ModelProto]:
    """The fp32 encoder, and `bundle` with the scale on which each factor is widened.

    Given samples of the `training` rows, side inputs may correct the network's points.
    """
    labels = np.array([row.truth for row in request.split.rows_of(Role.TRAIN, Role.TUNE)], float)
    clips = len({row.clip for row in request.split.rows_of(Role.CALIBRATE)})
    head = fit_head(request.manifest, tuning, labels, clips, _training(training) if training else None)
    for fitted in head.factors:
        if fitted.correction is not None:
            log.info("Side inputs correct the point of %s, since that lowers its error", fitted.factor.name)
        if fitted.factor.widening == "log":
            log.info("%s is widened on a relative scale, since that is tighter", fitted.factor.name)
    bundle = bundle.staged({}, factors=tuple(fitted.factor for fitted in head.factors))
    return bundle, with_head(network, head, OutputLayout.of(bundle.manifest).width)
