# From the repository's root: docker build -f deploy/Dockerfile -t decisiond:0.2.0 .
FROM python:3.15-trixie AS build
# Not for the machine that builds it: this runs on any x86-64 with AVX2, or any 64-bit Arm.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF"
RUN python -m venv /opt/decisiond
# llama.cpp first, so that a change to our code does not compile it again.
RUN CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" /opt/decisiond/bin/pip install --no-cache-dir llama-cpp-python==0.3.38
COPY pyproject.toml README.md LICENSE /source/
COPY gateway /source/gateway
COPY workers /source/workers
RUN /opt/decisiond/bin/pip install --no-cache-dir /source && cp "$(g++ -print-file-name=libgomp.so.1)" /opt/libgomp.so.1

FROM python:3.15-slim-trixie
COPY --from=build /opt/libgomp.so.1 /usr/local/lib/
COPY --from=build /opt/decisiond /opt/decisiond
RUN ldconfig && useradd --uid 10001 --user-group --home-dir /cache --create-home decisiond
ENV PATH="/opt/decisiond/bin:$PATH" HF_HOME=/cache XDG_CACHE_HOME=/cache
USER 10001
EXPOSE 8080
ENTRYPOINT ["decisiond"]
# It refuses to start without DECISIOND_API_KEY.
CMD ["serve", "--demo", "--host", "0.0.0.0"]
