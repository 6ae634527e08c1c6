name: latency-gateway

services:
  gateway:
    build: ../..
    env_file: .env
    environment:
      GATEWAY_POLICY: /etc/gateway/policy.yaml
      GATEWAY_REDIS_URL: redis://redis:6379
      GATEWAY_WORKERS: "2"
    ports: ["127.0.0.1:8000:8000"]
    # The folder, because a mounted file would go stale when an editor replaces it.
    volumes: ["./policy:/etc/gateway:ro", "gateway:/var/lib/gateway"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 40s # GATEWAY_GRACE_PERIOD, and time to flush
    restart: unless-stopped
    depends_on:
      redis: {condition: service_healthy}

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [admin-key]
    restart: unless-stopped

secrets:
  admin-key: {environment: ADMIN_KEY}

volumes:
  gateway:
  redis:
  prometheus:
