"""Why the gate is as it is."""

from enum import StrEnum


class Reason(StrEnum):
    OK = "ok"
    # The input
    NO_DATA = "no_data"
    MALFORMED_FRAME = "malformed_frame"
    STALE_FRAME = "stale_frame"
    FUTURE_FRAME = "future_frame"
    OUT_OF_ORDER = "out_of_order"
    CAMERA_RESTARTED = "camera_restarted"
    FROZEN_CAMERA = "frozen_camera"
    UNKNOWN_CAMERA = "unknown_camera"
    CAMERA_WITHOUT_BASELINE = "camera_without_baseline"
    CAMERAS_DISAGREE = "cameras_disagree"
    WRONG_UNITS = "wrong_units"
    SKIN_NOT_SEEN = "skin_not_seen"
    FLOOD = "flood"
    # The service
    CLOCK_STEP = "clock_step"
    ENGINE_FAULT = "engine_fault"
    ENGINE_STALLED = "engine_stalled"
    LATE = "late"
    SETTLING = "settling"
    OPERATOR_HOLD = "operator_hold"
    STOPPED = "stopped"
    # The case
    NO_TARGET = "no_target"
    NO_LUNGS = "no_lungs"
    UNKNOWN_CT_STATE = "unknown_ct_state"
    # The patient
    LEARNING_BASELINE = "learning_baseline"
    SETUP_ERROR = "setup_error"
    PATIENT_MOVED = "patient_moved"
    UNEXPLAINED_MOTION = "unexplained_motion"
    COUGH = "cough"
    IRREGULAR_BREATHING = "irregular_breathing"
    OUTSIDE_WINDOW = "outside_window"
    OUTSIDE_PHASE = "outside_phase"
    BREATH_NOT_HELD = "breath_not_held"


class Fault(Exception):
    """A frame from which the patient cannot be tracked."""

    def __init__(self, reason: Reason, coverage: float = 0.0) -> None:
        super().__init__(reason)
        self.reason, self.coverage = reason, coverage
