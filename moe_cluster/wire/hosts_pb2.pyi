from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hold(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    HOLD_NONE: _ClassVar[Hold]
    HOLD_NEW_PASSES: _ClassVar[Hold]
    HOLD_ALL: _ClassVar[Hold]
HOLD_NONE: Hold
HOLD_NEW_PASSES: Hold
HOLD_ALL: Hold

class Order(_message.Message):
    __slots__ = ("count", "drain", "version", "hold")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    count: bool
    drain: bool
    version: int
    hold: Hold
    def __init__(self, count: _Optional[bool] = ..., drain: _Optional[bool] = ..., version: _Optional[int] = ..., hold: _Optional[_Union[Hold, str]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("traffic", "vitals", "layers", "unanswered", "step", "step_seconds", "slow", "passes")
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    VITALS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOW_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    traffic: bytes
    vitals: bytes
    layers: _containers.RepeatedCompositeFieldContainer[LayerReport]
    unanswered: int
    step: int
    step_seconds: float
    slow: _containers.RepeatedScalarFieldContainer[bytes]
    passes: bytes
    def __init__(self, traffic: _Optional[bytes] = ..., vitals: _Optional[bytes] = ..., layers: _Optional[_Iterable[_Union[LayerReport, _Mapping]]] = ..., unanswered: _Optional[int] = ..., step: _Optional[int] = ..., step_seconds: _Optional[float] = ..., slow: _Optional[_Iterable[bytes]] = ..., passes: _Optional[bytes] = ...) -> None: ...

class LayerReport(_message.Message):
    __slots__ = ("layer", "pairs", "sampled_slots", "placement")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    layer: int
    pairs: bytes
    sampled_slots: bytes
    placement: bytes
    def __init__(self, layer: _Optional[int] = ..., pairs: _Optional[bytes] = ..., sampled_slots: _Optional[bytes] = ..., placement: _Optional[bytes] = ...) -> None: ...
