global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: brokerlab
    dns_sd_configs: # a scaled service has an address for each of its containers
      - type: A
        port: 9464
        refresh_interval: 5s
        names:
          - producer-kafka
          - shipping-kafka
          - billing-kafka
          - analytics-kafka
          - exporter-kafka
          - tasks-kafka
          - producer-rabbitmq
          - shipping-rabbitmq
          - billing-rabbitmq
          - analytics-rabbitmq
          - exporter-rabbitmq
          - tasks-rabbitmq
