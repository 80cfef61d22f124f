"""What happens to each of vLLM's flags that samebits does not declare. docs/reference/vllm.md shows it.

It covers vLLM 0.35, and older flags that are still passed. Each entry says what asks for nothing new:

    name        a switch: off
    name+       a switch: on
    name=a|b    takes a value: `a` or `b`
    name=       takes a value: an empty one, such as `{}`
    name=...    takes several values: an empty list
"""

from typing import Literal, NamedTuple


class Flag(NamedTuple):
    name: str
    takes: Literal["nothing", "one", "several"]
    harmless: tuple[str, ...]  # the values that ask for nothing new, in lower case
    outcome: Literal["accepted", "ignored", "refused"]  # for any other value
    note: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


_ACCEPTED = {
    "samebits always does this.": """
        enable-prompt-tokens-details enable-tokenizer-info-endpoint language-model-only""",
    "Sleep works without it. A server's routes for it need `--enable-weight-updates`.": "enable-sleep-mode",
    "An adapter may have any rank.": "max-expert-lora-rank= max-lora-rank=",
    "`--reasoning-parser` alone is enough.": "enable-reasoning",
    "A request's `priority` always counts, and equals share the steps.": "scheduling-policy=",
}

_IGNORED = {
    "No code from a checkpoint is ever run.": "trust-remote-code code-revision= model-impl=auto|vllm",
    "Long prompts are always prefilled in chunks.": "enable-chunked-prefill+",
    "Kernels and compilation.": """
        additional-config= attention-config= compilation-config= cuda-graph-sizes=...
        cudagraph-capture-sizes=... disable-cascade-attn enable-flashinfer-autotune gdn-prefill-backend=
        guided-decoding-backend=auto ir-op-priority= kda-decode-backend= kda-prefill-backend= kernel-config=
        linear-backend=auto max-cudagraph-capture-size= max-seq-len-to-capture= moe-backend=auto monokernel
        optimization-level= performance-mode= sparse-indexer-topk-backend= use-fp64-gumbel""",
    "Scheduling.": """
        async-scheduling async-scheduling-depth= cache-aware-admission-threshold=
        cache-aware-admission-window= long-prefill-token-threshold= long-prefill-token-threshold-adaptive
        max-async-kv-loads-per-step= max-num-active-seqs= max-num-inflight-kv-loads= max-num-scheduled-tokens=
        num-scheduler-steps=1 prefill-schedule-interval= scheduler-reserve-full-isl stream-interval=
        watermark=""",
    "The weights and the cache stay on the device, within `--gpu-memory-utilization`.": """
        cpu-offload-gb=0 cpu-offload-params=... disable-hybrid-kv-cache-manager enable-cumem-allocator
        enable-extensible-kv-cache enable-nccl-comm-suspend kv-cache-dtype-skip-layers=...
        kv-cache-memory-bytes= kv-offloading-backend= kv-offloading-size= offload-backend=
        offload-group-size=0 offload-num-in-group= offload-params=... offload-prefetch-step=
        prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit= sleep-mode-backend=
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... swa-bounded-replay swap-space=0""",
    "Processes and communication.": """
        all2all-backend= api-server-count=1 checkpoint-prepare-on-startup cp-kv-cache-interleave-size=
        cpu-distributed-timeout-seconds= data-parallel-backend=mp|ray
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
        data-parallel-supervisor-port= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate disable-custom-all-reduce
        disable-nccl-for-dp-synchronization distributed-timeout-seconds=
        dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-sync-interval= elastic-ep-max-dp-size= enable-batch-sharded-sampling enable-dbo enable-eplb
        enable-fault-tolerance enable-hc-sp enable-shm-tensor-arena eplb-config= fault-tolerance-config=
        master-port= numa-bind numa-bind-cpus=... numa-bind-nodes=... pp-microbatch-min-tokens=
        renderer-num-workers= ubatch-size= watchdog-config= worker-extension-cls=""",
    "How weights are read.": """
        allow-deprecated-quantization enable-ep-weight-filter ignore-patterns=...
        max-parallel-loading-workers= model-loader-extra-config= pt-load-map-location=
        safetensors-load-strategy= safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
        shuffle-safetensors-files use-tqdm-on-load""",
    "Logs, metrics and profiling.": """
        aggregate-engine-logging collect-detailed-traces=... cudagraph-metrics custom-histogram-buckets=
        disable-access-log-for-endpoints= disable-log-requests+ disable-uvicorn-access-log
        enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs
        enable-logging-iteration-details enable-mfu-metrics enable-per-request-metrics
        enable-server-load-tracking fail-on-environ-validation jit-monitor-mode= jit-monitor-verbose
        kv-cache-metrics kv-cache-metrics-sample= log-error-stack logging-config= max-log-len=
        otlp-traces-endpoint= per-request-spec-decode-metrics= profiler-config= ray-workers-use-nsight
        show-hidden-metrics-for-version= uvicorn-log-level=""",
    "The server has limits and routes of its own.": """
        anthropic-disabled-thinking-effort= cohere-format= cohere-is-reasoning-model disable-fastapi-docs
        enable-flash-late-interaction enable-offline-docs enable-scale-out h11-max-header-count=
        h11-max-incomplete-event-size= max-num-queued-reqs= max-num-queued-tokens=
        max-tokenize-tokens= shutdown-timeout= sse-keep-alive-interval=""",
    "One adapter of any rank is merged into the weights.": """
        default-mm-loras= enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-tower-connector-lora fully-sharded-loras lora-dtype=auto lora-split-k-reduction=
        max-cpu-loras=1 max-lora-cls-labels= max-loras=1 specialize-active-lora""",
    "Only text is served.": """
        allowed-local-media-path= allowed-media-domains=... disable-chunked-mm-input ec-events-config=
        ec-manager-config= enable-mm-processor-stats encoder-cache-size= interleave-mm-strings
        limit-mm-per-prompt= media-io-kwargs= mm-device-do-normalize mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb=
        mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-processor-kwargs=
        mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc= mm-tensor-refs-config=
        skip-mm-profiling trust-request-mm-kwargs video-pruning-method= video-pruning-rate=""",
    "Linear attention has one way to compute and cache its state.": """
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint engram-config=
        mamba-backend= mamba-block-size= mamba-cache-dtype=auto mamba-cache-mode= mamba-cache-philox-rounds=
        mamba-config= mamba-prefill-backend= mamba-ssm-cache-dtype=auto mamba-ssu-algorithm=
        replayssm-buffer-len= use-replayssm""",
}

_REFUSED = {
    "Models compute in bf16.": "dtype=auto|bfloat16",
    "The KV cache is bf16.": "kv-cache-dtype=auto|bfloat16 calculate-kv-scales",
    "Weights are used as the checkpoint has them, in bf16, block FP8 or MXFP4.": """
        quantization= quantization-config=""",
    "Leave it out: Hugging Face's tokenizer files are read.": "tokenizer-mode=auto|hf|slow",
    "Leave it out: Hugging Face's config.json is read.": "config-format=auto|hf",
    "The configuration is the model's config.json. Change it with `--hf-overrides`.": """
        disable-sliding-window hf-config-path= rope-scaling= rope-theta=""",
    "Set `HF_TOKEN` instead.": "hf-token=true",
    "Models only generate text.": """
        convert=auto|none diffusion-config= enable-mm-embeds enable-prompt-embeds io-processor-plugin=
        mm-encoder-only omni pooler-config= runner=auto|generate task=auto|generate""",
    "An adapter is applied to every module that it has.": "lora-target-modules=...",
    "Lay the model out with `-tp`, `-dp` and `-ep`.": """
        decode-context-parallel-size=1 enable-elastic-ep pipeline-parallel-size=1
        prefill-context-parallel-size=1""",
    "One command starts every rank, on Ray. For several nodes, give it `--ray-address`.": """
        data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-rank= data-parallel-size-local=
        data-parallel-start-rank=0 distributed-executor-backend=mp|ray|uni headless master-addr= nnodes=1
        node-rank=0""",
    "Set `CUDA_VISIBLE_DEVICES` instead.": "device-ids=",
    "Each replica computes and keeps its own cache.": """
        ec-transfer-config= kv-events-config= kv-sharing-fast-prefill kv-transfer-config=""",
    "Only n-gram speculation is implemented, by `--speculative-config`.": """
        spec-method= spec-model= spec-tokens=""",
    "No plugin is loaded.": """
        logits-processors=... middleware= model-class-overrides= reasoning-parser-plugin= scheduler-cls=
        tool-parser-plugin= tool-server= worker-cls=auto""",
    "It would change answers.": """
        aux-output-config= chat-template-content-format=auto|string enable-return-routed-experts
        enable-trace-replay exclude-tools-when-tool-choice-none fingerprint-mode=full fingerprint-value=
        masked-token-ids=... model-weights= reasoning-config= reasoning-effort-map= response-role=assistant
        return-sampling-mask structured-outputs-config= tool-strict-level= trust-request-chat-template
        watermark-config=""",
    "Ask for it in each request.": "enable-force-include-usage return-tokens-as-token-ids",
    "Use `--skip-tokenizer-init`.": "tokens-only",
    "Use `--enable-weight-updates`.": "weight-transfer-config=",
    "The server speaks plain HTTP on `--host` and `--port`. Put a proxy before it.": """
        allow-credentials allowed-headers= allowed-methods= allowed-origins=
        enable-ssl-refresh grpc grpc-port= root-path= ssl-ca-certs= ssl-cert-reqs=0 ssl-certfile=
        ssl-ciphers= ssl-keyfile= uds=""",
}

# Also those of declared options.
SHORT_FLAGS = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
    "speculative_config": "-sc",
}


def _flag(entry: str, outcome: Literal["accepted", "ignored", "refused"], note: str) -> Flag:
    name, equals, values = entry.partition("=")
    name = name.removesuffix("+").replace("-", "_")
    if not equals:
        return Flag(name, "nothing", ("true", "1") if entry.endswith("+") else ("false", "0"), outcome, note)
    if values == "...":
        return Flag(name, "several", (), outcome, note)
    return Flag(name, "one", tuple(filter(None, values.split("|"))), outcome, note)


TABLE = [
    *(_flag(entry, "accepted", note) for note, entries in _ACCEPTED.items() for entry in entries.split()),
    *(_flag(entry, "ignored", note) for note, entries in _IGNORED.items() for entry in entries.split()),
    *(_flag(entry, "refused", note) for note, entries in _REFUSED.items() for entry in entries.split()),
]
