# For `serve run` and `serve deploy`: see docs/guide/deployment.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # Serve's own default is every interface. Set VLLM_API_KEY before you widen this.
  port: 8000
applications:
  - name: samebits
    import_path: samebits.deploy.serve:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      max_model_len: 2048
