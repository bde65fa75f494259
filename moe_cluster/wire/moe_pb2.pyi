from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_FLOAT8_ROWS: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT16: DType
DTYPE_BFLOAT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_FLOAT8_ROWS: DType

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("id", "layer", "x", "router_logits", "topk_ids", "topk_weights", "timeout_seconds", "cancel", "impatient", "weights_digest", "part_of")
    ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    ROUTER_LOGITS_FIELD_NUMBER: _ClassVar[int]
    TOPK_IDS_FIELD_NUMBER: _ClassVar[int]
    TOPK_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    IMPATIENT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PART_OF_FIELD_NUMBER: _ClassVar[int]
    id: int
    layer: int
    x: Tensor
    router_logits: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    timeout_seconds: float
    cancel: bool
    impatient: bool
    weights_digest: str
    part_of: Pass
    def __init__(self, id: _Optional[int] = ..., layer: _Optional[int] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., router_logits: _Optional[_Union[Tensor, _Mapping]] = ..., topk_ids: _Optional[_Union[Tensor, _Mapping]] = ..., topk_weights: _Optional[_Union[Tensor, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., cancel: _Optional[bool] = ..., impatient: _Optional[bool] = ..., weights_digest: _Optional[str] = ..., part_of: _Optional[_Union[Pass, _Mapping]] = ...) -> None: ...

class Pass(_message.Message):
    __slots__ = ("id", "continues", "ends")
    ID_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    continues: bool
    ends: bool
    def __init__(self, id: _Optional[int] = ..., continues: _Optional[bool] = ..., ends: _Optional[bool] = ...) -> None: ...

class ForwardReply(_message.Message):
    __slots__ = ("id", "y", "queue_seconds", "compute_seconds", "error", "weights_digest", "version")
    ID_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    id: int
    y: Tensor
    queue_seconds: float
    compute_seconds: float
    error: Error
    weights_digest: str
    version: int
    def __init__(self, id: _Optional[int] = ..., y: _Optional[_Union[Tensor, _Mapping]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., weights_digest: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("direct",)
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    direct: bool
    def __init__(self, direct: _Optional[bool] = ...) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("model", "model_type", "layers", "buckets", "limits", "offer", "model_fingerprint", "earlier_fingerprints", "model_digest", "origin", "updating")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_type: str
    layers: _containers.RepeatedCompositeFieldContainer[LayerInfo]
    buckets: _containers.RepeatedScalarFieldContainer[int]
    limits: Limits
    offer: Offer
    model_fingerprint: str
    earlier_fingerprints: _containers.RepeatedScalarFieldContainer[str]
    model_digest: str
    origin: Origin
    updating: bool
    def __init__(self, model: _Optional[str] = ..., model_type: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[LayerInfo, _Mapping]]] = ..., buckets: _Optional[_Iterable[int]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., model_fingerprint: _Optional[str] = ..., earlier_fingerprints: _Optional[_Iterable[str]] = ..., model_digest: _Optional[str] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., updating: _Optional[bool] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("source", "revision", "adapter", "adapter_digest", "engine_needs_adapter", "samples")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ENGINE_NEEDS_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    source: str
    revision: str
    adapter: str
    adapter_digest: str
    engine_needs_adapter: bool
    samples: _containers.RepeatedCompositeFieldContainer[TensorSample]
    def __init__(self, source: _Optional[str] = ..., revision: _Optional[str] = ..., adapter: _Optional[str] = ..., adapter_digest: _Optional[str] = ..., engine_needs_adapter: _Optional[bool] = ..., samples: _Optional[_Iterable[_Union[TensorSample, _Mapping]]] = ...) -> None: ...

class TensorSample(_message.Message):
    __slots__ = ("name", "dtype", "shape", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("port", "ip", "certificate", "ticket", "secret", "turn", "plaintext_rows")
    PORT_FIELD_NUMBER: _ClassVar[int]
    IP_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    PLAINTEXT_ROWS_FIELD_NUMBER: _ClassVar[int]
    port: int
    ip: str
    certificate: str
    ticket: bytes
    secret: bytes
    turn: int
    plaintext_rows: bool
    def __init__(self, port: _Optional[int] = ..., ip: _Optional[str] = ..., certificate: _Optional[str] = ..., ticket: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., turn: _Optional[int] = ..., plaintext_rows: _Optional[bool] = ...) -> None: ...

class Routes(_message.Message):
    __slots__ = ("hosts",)
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[Route]
    def __init__(self, hosts: _Optional[_Iterable[_Union[Route, _Mapping]]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("gang", "ip", "port", "certificate", "room")
    GANG_FIELD_NUMBER: _ClassVar[int]
    IP_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    gang: str
    ip: str
    port: int
    certificate: str
    room: int
    def __init__(self, gang: _Optional[str] = ..., ip: _Optional[str] = ..., port: _Optional[int] = ..., certificate: _Optional[str] = ..., room: _Optional[int] = ...) -> None: ...

class LayerInfo(_message.Message):
    __slots__ = ("layer", "hidden", "num_experts", "width", "routing", "activation", "gates_on", "shared_width", "dtype", "weight_format", "router_fingerprint", "weights_digest", "checkpoint_digest", "experts_digest", "activation_settings", "latent")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    NUM_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    GATES_ON_FIELD_NUMBER: _ClassVar[int]
    SHARED_WIDTH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    LATENT_FIELD_NUMBER: _ClassVar[int]
    layer: int
    hidden: int
    num_experts: int
    width: int
    routing: Routing
    activation: str
    gates_on: str
    shared_width: int
    dtype: str
    weight_format: str
    router_fingerprint: str
    weights_digest: str
    checkpoint_digest: str
    experts_digest: str
    activation_settings: str
    latent: int
    def __init__(self, layer: _Optional[int] = ..., hidden: _Optional[int] = ..., num_experts: _Optional[int] = ..., width: _Optional[int] = ..., routing: _Optional[_Union[Routing, _Mapping]] = ..., activation: _Optional[str] = ..., gates_on: _Optional[str] = ..., shared_width: _Optional[int] = ..., dtype: _Optional[str] = ..., weight_format: _Optional[str] = ..., router_fingerprint: _Optional[str] = ..., weights_digest: _Optional[str] = ..., checkpoint_digest: _Optional[str] = ..., experts_digest: _Optional[str] = ..., activation_settings: _Optional[str] = ..., latent: _Optional[int] = ...) -> None: ...

class Routing(_message.Message):
    __slots__ = ("top_k", "score", "select_first", "renormalize", "scale", "router_bias", "selection_bias", "groups", "top_groups", "group_score", "logit_cap", "jitter", "zero_experts", "by_client")
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIRST_FIELD_NUMBER: _ClassVar[int]
    RENORMALIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ROUTER_BIAS_FIELD_NUMBER: _ClassVar[int]
    SELECTION_BIAS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TOP_GROUPS_FIELD_NUMBER: _ClassVar[int]
    GROUP_SCORE_FIELD_NUMBER: _ClassVar[int]
    LOGIT_CAP_FIELD_NUMBER: _ClassVar[int]
    JITTER_FIELD_NUMBER: _ClassVar[int]
    ZERO_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    BY_CLIENT_FIELD_NUMBER: _ClassVar[int]
    top_k: int
    score: str
    select_first: bool
    renormalize: bool
    scale: float
    router_bias: bool
    selection_bias: bool
    groups: int
    top_groups: int
    group_score: str
    logit_cap: float
    jitter: float
    zero_experts: int
    by_client: str
    def __init__(self, top_k: _Optional[int] = ..., score: _Optional[str] = ..., select_first: _Optional[bool] = ..., renormalize: _Optional[bool] = ..., scale: _Optional[float] = ..., router_bias: _Optional[bool] = ..., selection_bias: _Optional[bool] = ..., groups: _Optional[int] = ..., top_groups: _Optional[int] = ..., group_score: _Optional[str] = ..., logit_cap: _Optional[float] = ..., jitter: _Optional[float] = ..., zero_experts: _Optional[int] = ..., by_client: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_request_tokens", "max_queued_bytes", "max_client_requests", "max_client_streams")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CLIENT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_CLIENT_STREAMS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_request_tokens: int
    max_queued_bytes: int
    max_client_requests: int
    max_client_streams: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., max_client_requests: _Optional[int] = ..., max_client_streams: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("model", "replicas", "layers", "traffic", "dashboard", "draining", "slowest", "model_digest", "source", "adapter", "updates", "committed_updates", "failed_updates")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    DASHBOARD_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    FAILED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    model: str
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    layers: _containers.RepeatedCompositeFieldContainer[LayerLoad]
    traffic: Traffic
    dashboard: str
    draining: bool
    slowest: _containers.RepeatedCompositeFieldContainer[Slow]
    model_digest: str
    source: str
    adapter: str
    updates: _containers.RepeatedCompositeFieldContainer[UpdateRecord]
    committed_updates: int
    failed_updates: int
    def __init__(self, model: _Optional[str] = ..., replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ..., layers: _Optional[_Iterable[_Union[LayerLoad, _Mapping]]] = ..., traffic: _Optional[_Union[Traffic, _Mapping]] = ..., dashboard: _Optional[str] = ..., draining: _Optional[bool] = ..., slowest: _Optional[_Iterable[_Union[Slow, _Mapping]]] = ..., model_digest: _Optional[str] = ..., source: _Optional[str] = ..., adapter: _Optional[str] = ..., updates: _Optional[_Iterable[_Union[UpdateRecord, _Mapping]]] = ..., committed_updates: _Optional[int] = ..., failed_updates: _Optional[int] = ...) -> None: ...

class UpdateRecord(_message.Message):
    __slots__ = ("source", "adapter", "state", "error", "model_digest", "started_at", "pause_seconds")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    source: str
    adapter: str
    state: str
    error: str
    model_digest: str
    started_at: float
    pause_seconds: float
    def __init__(self, source: _Optional[str] = ..., adapter: _Optional[str] = ..., state: _Optional[str] = ..., error: _Optional[str] = ..., model_digest: _Optional[str] = ..., started_at: _Optional[float] = ..., pause_seconds: _Optional[float] = ...) -> None: ...

class Slow(_message.Message):
    __slots__ = ("kind", "id", "seen_at", "ended_at", "seconds", "layer", "tokens", "bucket", "bytes", "outcome", "unread_seconds", "queue_seconds", "compute_seconds", "late_hosts", "client")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    UNREAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATE_HOSTS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    id: int
    seen_at: str
    ended_at: float
    seconds: float
    layer: int
    tokens: int
    bucket: int
    bytes: int
    outcome: str
    unread_seconds: float
    queue_seconds: float
    compute_seconds: float
    late_hosts: _containers.RepeatedScalarFieldContainer[str]
    client: str
    def __init__(self, kind: _Optional[str] = ..., id: _Optional[int] = ..., seen_at: _Optional[str] = ..., ended_at: _Optional[float] = ..., seconds: _Optional[float] = ..., layer: _Optional[int] = ..., tokens: _Optional[int] = ..., bucket: _Optional[int] = ..., bytes: _Optional[int] = ..., outcome: _Optional[str] = ..., unread_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., late_hosts: _Optional[_Iterable[str]] = ..., client: _Optional[str] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("state", "generation", "hosts", "last_error", "platform", "mesh", "kernel", "paths", "weight_bytes", "excluded", "name", "restarts", "steps", "last_error_at")
    STATE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_AT_FIELD_NUMBER: _ClassVar[int]
    state: str
    generation: int
    hosts: _containers.RepeatedCompositeFieldContainer[Host]
    last_error: str
    platform: str
    mesh: str
    kernel: str
    paths: _containers.RepeatedCompositeFieldContainer[Path]
    weight_bytes: int
    excluded: _containers.RepeatedScalarFieldContainer[str]
    name: str
    restarts: int
    steps: int
    last_error_at: float
    def __init__(self, state: _Optional[str] = ..., generation: _Optional[int] = ..., hosts: _Optional[_Iterable[_Union[Host, _Mapping]]] = ..., last_error: _Optional[str] = ..., platform: _Optional[str] = ..., mesh: _Optional[str] = ..., kernel: _Optional[str] = ..., paths: _Optional[_Iterable[_Union[Path, _Mapping]]] = ..., weight_bytes: _Optional[int] = ..., excluded: _Optional[_Iterable[str]] = ..., name: _Optional[str] = ..., restarts: _Optional[int] = ..., steps: _Optional[int] = ..., last_error_at: _Optional[float] = ...) -> None: ...

class Path(_message.Message):
    __slots__ = ("bucket", "backend", "exchange", "reason")
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    bucket: int
    backend: str
    exchange: str
    reason: str
    def __init__(self, bucket: _Optional[int] = ..., backend: _Optional[str] = ..., exchange: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Host(_message.Message):
    __slots__ = ("rank", "pid", "node", "address", "process_index", "devices", "bytes_read", "compiles", "cache_hits", "channel", "steps", "step_seconds", "memory_used", "memory_limit", "ingress")
    RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    BYTES_READ_FIELD_NUMBER: _ClassVar[int]
    COMPILES_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    INGRESS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    pid: int
    node: str
    address: str
    process_index: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    bytes_read: int
    compiles: int
    cache_hits: int
    channel: str
    steps: int
    step_seconds: float
    memory_used: int
    memory_limit: int
    ingress: str
    def __init__(self, rank: _Optional[int] = ..., pid: _Optional[int] = ..., node: _Optional[str] = ..., address: _Optional[str] = ..., process_index: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., bytes_read: _Optional[int] = ..., compiles: _Optional[int] = ..., cache_hits: _Optional[int] = ..., channel: _Optional[str] = ..., steps: _Optional[int] = ..., step_seconds: _Optional[float] = ..., memory_used: _Optional[int] = ..., memory_limit: _Optional[int] = ..., ingress: _Optional[str] = ...) -> None: ...

class LayerLoad(_message.Message):
    __slots__ = ("layer", "expert_load", "device_load", "weights_digest")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LOAD_FIELD_NUMBER: _ClassVar[int]
    DEVICE_LOAD_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    layer: int
    expert_load: _containers.RepeatedScalarFieldContainer[int]
    device_load: _containers.RepeatedScalarFieldContainer[int]
    weights_digest: str
    def __init__(self, layer: _Optional[int] = ..., expert_load: _Optional[_Iterable[int]] = ..., device_load: _Optional[_Iterable[int]] = ..., weights_digest: _Optional[str] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("requests", "steps", "tokens", "padding_tokens", "queued_bytes", "queued_tokens", "rerun_steps", "outcomes", "queue_seconds", "step_seconds", "total_seconds", "relayed_tokens")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RERUN_STEPS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RELAYED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    steps: int
    tokens: int
    padding_tokens: int
    queued_bytes: int
    queued_tokens: int
    rerun_steps: int
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    queue_seconds: Histogram
    step_seconds: Histogram
    total_seconds: Histogram
    relayed_tokens: int
    def __init__(self, requests: _Optional[int] = ..., steps: _Optional[int] = ..., tokens: _Optional[int] = ..., padding_tokens: _Optional[int] = ..., queued_bytes: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., rerun_steps: _Optional[int] = ..., outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ..., queue_seconds: _Optional[_Union[Histogram, _Mapping]] = ..., step_seconds: _Optional[_Union[Histogram, _Mapping]] = ..., total_seconds: _Optional[_Union[Histogram, _Mapping]] = ..., relayed_tokens: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("code", "count")
    CODE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    code: str
    count: int
    def __init__(self, code: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("bounds", "counts", "sum")
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[int]
    sum: float
    def __init__(self, bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., sum: _Optional[float] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("steps", "max_seconds")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    max_seconds: float
    def __init__(self, steps: _Optional[int] = ..., max_seconds: _Optional[float] = ...) -> None: ...

class ProfileReply(_message.Message):
    __slots__ = ("traces", "steps")
    TRACES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    traces: _containers.RepeatedCompositeFieldContainer[Trace]
    steps: int
    def __init__(self, traces: _Optional[_Iterable[_Union[Trace, _Mapping]]] = ..., steps: _Optional[int] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("replica", "rank", "zip")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ZIP_FIELD_NUMBER: _ClassVar[int]
    replica: int
    rank: int
    zip: bytes
    def __init__(self, replica: _Optional[int] = ..., rank: _Optional[int] = ..., zip: _Optional[bytes] = ...) -> None: ...

class RebalanceRequest(_message.Message):
    __slots__ = ("dry_run",)
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    dry_run: bool
    def __init__(self, dry_run: _Optional[bool] = ...) -> None: ...

class RebalanceReply(_message.Message):
    __slots__ = ("layers", "mesh", "devices", "seconds")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[LayerPlan]
    mesh: str
    devices: int
    seconds: float
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerPlan, _Mapping]]] = ..., mesh: _Optional[str] = ..., devices: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class LayerPlan(_message.Message):
    __slots__ = ("layer", "pairs", "imbalance_before", "imbalance_after", "moves", "placement")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    IMBALANCE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    IMBALANCE_AFTER_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    layer: int
    pairs: int
    imbalance_before: float
    imbalance_after: float
    moves: _containers.RepeatedCompositeFieldContainer[Move]
    placement: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, layer: _Optional[int] = ..., pairs: _Optional[int] = ..., imbalance_before: _Optional[float] = ..., imbalance_after: _Optional[float] = ..., moves: _Optional[_Iterable[_Union[Move, _Mapping]]] = ..., placement: _Optional[_Iterable[int]] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("expert", "device")
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    expert: int
    device: int
    def __init__(self, expert: _Optional[int] = ..., device: _Optional[int] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("model", "revision", "adapter")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    adapter: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., adapter: _Optional[str] = ...) -> None: ...

class UpdateProgress(_message.Message):
    __slots__ = ("layer", "weights_digest", "skipped", "done", "total")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    layer: int
    weights_digest: str
    skipped: bool
    done: int
    total: int
    def __init__(self, layer: _Optional[int] = ..., weights_digest: _Optional[str] = ..., skipped: _Optional[bool] = ..., done: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class UpdateStep(_message.Message):
    __slots__ = ("stage", "hold", "swap", "release")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    SWAP_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    stage: UpdateRequest
    hold: bool
    swap: bool
    release: bool
    def __init__(self, stage: _Optional[_Union[UpdateRequest, _Mapping]] = ..., hold: _Optional[bool] = ..., swap: _Optional[bool] = ..., release: _Optional[bool] = ...) -> None: ...

class UpdateStepReply(_message.Message):
    __slots__ = ("progress", "passes")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    progress: UpdateProgress
    passes: Passes
    def __init__(self, progress: _Optional[_Union[UpdateProgress, _Mapping]] = ..., passes: _Optional[_Union[Passes, _Mapping]] = ...) -> None: ...

class Passes(_message.Message):
    __slots__ = ("busy", "open", "ended")
    BUSY_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    busy: bool
    open: _containers.RepeatedScalarFieldContainer[int]
    ended: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, busy: _Optional[bool] = ..., open: _Optional[_Iterable[int]] = ..., ended: _Optional[_Iterable[int]] = ...) -> None: ...
