"""Launch lines from KTransformers' users, but for their paths and their address."""

ADDRESS = "--host 127.0.0.1 --port 0"

KIMI = (
    ADDRESS + " --model {model} --kt-weight-path {model} "
    "--kt-cpuinfer 52 --kt-threadpool-count 2 --kt-num-gpu-experts 0 --kt-method RAWINT4 "
    "--kt-gpu-prefill-token-threshold 400 --kt-max-deferred-experts-per-token 1 --trust-remote-code "
    "--mem-fraction-static 0.94 --served-model-name Kimi-K2-Thinking --enable-mixed-chunk --enable-p2p-check "
    "--disable-shared-experts-fusion --chunked-prefill-size 30000 --max-total-tokens 30000 "
    "--attention-backend flashinfer"
)

CPU_WEIGHTS = "--input-path {source} --input-type bf16 --output {output} --quant-method int4"
GPU_WEIGHTS = "--model_id {source} --output_dir {output} --quant_method RTN --quant_type W4A16"
QWEN = (
    "--model {model} --port 0 --kt-method AMXINT4 --kt-weight-path {experts} "
    "--kt-cpuinfer 64 --kt-threadpool-count 2 --kt-num-gpu-experts 32 --kt-max-deferred-experts-per-token 2"
)

DEEPSEEK = (
    "--port 0 --model_path {model} --gguf_path {weights} --cpu_infer 62 "
    "--optimize_config_path {rules} "
    "--max_new_tokens 1024 --cache_lens 32768 --chunk_size 256 --max_batch_size 4 --backend_type {backend}"
)


def words(line, **values):
    return [word.format(**values) for word in line.split()]
