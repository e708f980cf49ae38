# From the repository's root:
#   docker build -f deploy/Dockerfile -t shoal:local .
#   docker build -f deploy/Dockerfile -t shoal-cuda:local --build-arg TORCH=cuda .

FROM mambaorg/micromamba:2.3.3 AS environment
USER root
ARG TORCH=cpu
ARG TORCH_VERSION=2.13.0
ENV PATH=/opt/env/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

# PyPI's torch brings gigabytes of CUDA, so the CPU build is conda-forge's, which pip then keeps.
RUN case "$TORCH" in \
        cpu) conda_torch="pytorch-cpu=$TORCH_VERSION" ;; \
        cuda) conda_torch= ;; \
        *) echo "TORCH must be cpu or cuda, not '$TORCH'." >&2; exit 1 ;; \
    esac \
    && micromamba create --yes --prefix /opt/env --override-channels --channel conda-forge \
        python=3.11 pip $conda_torch \
    && pip install "torch==$TORCH_VERSION"

WORKDIR /src
COPY pyproject.toml deploy/requirements.txt ./
RUN python -c "import tomllib; \
        print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > dependencies.txt \
    && pip install "torch==$TORCH_VERSION" -r dependencies.txt -r requirements.txt


# A stage of its own, so that a change to the source leaves the large layer above as it is.
FROM environment AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .


# Debian 13 for etcd 3.5: 3.4 refuses to start on Arm.
FROM debian:trixie-slim
# torch looks up the user's name. Docker gives a new volume the owner of the folder that it covers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates etcd-client etcd-server tini \
    && rm -rf /var/lib/apt/lists/* /var/lib/etcd \
    && groupadd --gid 10001 shoal \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home shoal \
    && install -d -o shoal -g shoal /shoal /etc/shoal/token /var/lib/etcd

COPY --from=environment /opt/env /opt/env
COPY --from=wheel /wheel /opt/shoal/wheel
COPY examples /opt/shoal/examples
COPY deploy/entrypoint.sh /opt/shoal/entrypoint.sh
ENV PATH=/opt/env/bin:$PATH PYTHONUNBUFFERED=1 NUMBA_CACHE_DIR=/tmp/numba

# Through the entry point, which chooses the CPU target here just as it will in a container.
RUN pip install --no-cache-dir --no-deps --no-index /opt/shoal/wheel/*.whl \
    && chmod -R a+rX /opt/shoal \
    && mkdir /opt/shoal/kernels \
    && /opt/shoal/entrypoint.sh python -m shoal.pserver.precompile \
    && mv -T "$NUMBA_CACHE_DIR" /opt/shoal/kernels

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /shoal
# As process 1, Python would ignore SIGTERM wherever it has no handler, as in a script's imports.
ENTRYPOINT ["tini", "--", "/opt/shoal/entrypoint.sh"]
CMD ["shoal", "--help"]
