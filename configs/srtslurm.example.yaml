# The cluster file: what belongs to a site rather than to a recipe. It is optional, and so is every key.
# Copy it to srtslurm.yaml where you run srtslurm (or up to two folders above), or name it in $SRTSLURM_CONFIG.
# docs/reference.md lists every key.

# Slurm. Without these, sbatch uses its own defaults.
#default_account: perf
#default_partition: batch
#default_time_limit: "4:00:00"
#default_sbatch_directives: {qos: normal}

# The interface whose address the nodes use for each other.
#network_interface: eth0

# Aliases, so that recipes name no paths.
#model_paths: {glm-5-fp4: /lustre/models/GLM-5-NVFP4}
#containers: {"lmsysorg/sglang:v0.5.11-cu130": /lustre/images/sglang-0.5.11.sqsh}

# Host path to container path, for every job. configs/ is always mounted at /configs.
#default_mounts: {/lustre/cache/huggingface: /root/.cache/huggingface}

# pyxis, apptainer, docker, podman or none.
#container_runtime: pyxis

# Programs on the compute nodes, if they are not on PATH.
#python: /usr/bin/python3.11
#binaries: {etcd: /opt/etcd/etcd, nats-server: /opt/nats/nats-server}

# Where runs go. The compute nodes must see this folder.
#output_dir: /lustre/runs

# Where images, models and compiled kernels are kept between runs. The compute nodes must see this too.
#cache_dir: /lustre/srtslurm-cache
#cache_limit_gb: 2000
