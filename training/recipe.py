"""The backbone, the teacher and the schedule that suit a labelled folder."""

import logging
from typing import Any

from ..data.dataset import Role
from ..data.split import Split
from .config import AUTO, NONE, Config, EncoderConfig
from .networks.hub import UnreachableError, fetch
from .teaching.lessons import MOST_FITTED

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
TEACHER = "vit_small_patch14_dinov2.lvd142m"

_FROM_SCRATCH = {"widths": (16, 32, 64, 128), "stem": "patch", "steps": 3000, "epochs": 60, "rate": 0.012}
_FINE_TUNING = {"steps": 1600, "epochs": 36, "rate": 0.0015}
_RESNET_SETTINGS = {"depth", "widths", "stem", "weights"}
_MANY_FRAMES = 2000
_FOOTAGE = 5  # pictures in a clip, from which they are frames of video
log = logging.getLogger(__name__)


def _is_long_footage(rows: Split) -> bool:
    """Many frames of video show one camera's narrow world, which a quicker network learns as well from scratch."""
    training = rows.rows_of(Role.TRAIN)
    pictures = len({(row.file, row.frame) for row in training})
    return pictures > _MANY_FRAMES and pictures >= _FOOTAGE * len({row.clip for row in training})


def _at_hand(name: str, otherwise: str) -> str:
    try:
        fetch(name)
    except UnreachableError:
        log.warning("%s is not on this machine, and huggingface.co cannot be reached: %s", name, otherwise)
        return NONE
    return name


def _backbone(settings: EncoderConfig, rows: Split) -> str:
    if settings.model_fields_set & _RESNET_SETTINGS:
        log.info("Backbone: the ResNet that the settings describe")
        return NONE
    if _is_long_footage(rows):
        log.info("Backbone: a narrow ResNet from scratch, which suits so many frames of video")
        return NONE
    chosen = _at_hand(BACKBONE, "training from scratch, which needs more labels for the same width")
    if chosen != NONE:
        log.info("Backbone: %s, pretrained, which suits few or varied pictures", chosen)
    return chosen


def _teacher(settings: EncoderConfig, rows: Split) -> str:
    few_labels = len(rows.rows_of(Role.TRAIN)) <= MOST_FITTED
    if rows.unlabelled:
        reason = "to label the unlabelled pictures"
    elif few_labels and settings.pretrained:
        reason = "since labels are few"
    else:
        return NONE
    chosen = _at_hand(TEACHER, "training with no teacher")
    if chosen != NONE:
        log.info("Teacher: %s, %s", chosen, reason)
    return chosen


def with_recipe(config: Config, rows: Split) -> Config:
    """Settle each "auto", and fill in the settings that were not given to suit the backbone."""
    settings = config.encoder
    given = settings.model_fields_set
    if settings.backbone == AUTO:
        settings = settings.model_copy(update={"backbone": _backbone(settings, rows)})
    if settings.teacher == AUTO:
        settings = settings.model_copy(update={"teacher": _teacher(settings, rows)})
    if settings.backbone is not None:
        usual: dict[str, Any] = _FINE_TUNING if settings.pretrained else _FROM_SCRATCH
        asked = given | {"epochs"} if "steps" in given else given  # so that steps that were asked for all run
        settings = settings.model_copy(update={key: usual[key] for key in usual.keys() - asked})
    if rows.unlabelled and settings.teacher in (None, NONE):
        log.warning("With no teacher, the %s unlabelled pictures are not used", f"{len(rows.unlabelled):,}")
    return config.model_copy(update={"encoder": settings})
