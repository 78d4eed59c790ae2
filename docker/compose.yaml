# A Ray head, workers and MLflow on one machine. `make cluster-up` runs it, and supplies the token.
name: rlops

x-service: &service
  image: ${RLOPS_IMAGE:-rlops:0.2.0}
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  # exec, because a job's pip packages are installed under /tmp.
  tmpfs: ["/tmp:exec,mode=1777", "/home/rlops:exec,mode=1777"]

x-ray: &ray
  <<: *service
  shm_size: 1gb  # holds the object store
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
    MLFLOW_TRACKING_URI: http://mlflow:5000

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 120s

services:
  head:
    <<: *ray
    # With ray_bootstrap_config.yaml in place, Ray asks no cloud metadata address.
    command:
      - bash
      - -c
      - >-
        echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml &&
        exec ray start --head --block --dashboard-host=0.0.0.0 --dashboard-agent-listen-port=52365
        --object-store-memory=800000000 --num-cpus="$$0"
      - ${RLOPS_CPUS:-2}
    ports: ["127.0.0.1:${RLOPS_DASHBOARD_PORT:-8265}:8265"]
    healthcheck:
      <<: *health
      test: &ray-is-up python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:52365/api/healthz')"

  worker:
    <<: *ray
    command:
      - ray
      - start
      - --block
      - --address=head:6379
      - --dashboard-agent-listen-port=52365
      - --object-store-memory=800000000
      - --num-cpus=${RLOPS_CPUS:-2}
    deploy:
      replicas: ${RLOPS_WORKERS:-1}
    restart: on-failure
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: *ray-is-up

  mlflow:
    <<: *service
    command: [mlflow, server, --host=0.0.0.0, --port=5000, --workers=1]
    environment:
      MLFLOW_BACKEND_STORE_URI: sqlite:////data/mlflow.db
      MLFLOW_ARTIFACTS_DESTINATION: /data/artifacts
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["mlflow:/data"]
    ports: ["127.0.0.1:${RLOPS_MLFLOW_PORT:-5000}:5000"]
    healthcheck:
      <<: *health
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"

volumes:
  mlflow:
