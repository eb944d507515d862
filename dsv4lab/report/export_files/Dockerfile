# BASE is an image that has vLLM {{ version }}. The build stops if it has another.
ARG BASE{{ "=" + image if image else "" }}
FROM ${BASE}
RUN command -v patch || (apt-get update && apt-get install -y --no-install-recommends patch)
COPY start.sh stack.patch /opt/stack/
{% if has_files %}
COPY files /opt/stack/files
{% endif %}
ENV MODEL_DIR=/model WORK_DIR=/opt/stack/work LISTEN_ON=0.0.0.0
RUN bash /opt/stack/start.sh --prepare
EXPOSE {{ port }}
ENTRYPOINT ["bash", "/opt/stack/start.sh"]
CMD []
