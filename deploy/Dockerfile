# From the repository's root: docker build -f deploy/Dockerfile -t dio .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin dio && cp target/release/dio /dio

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /dio /usr/local/bin/dio
RUN install -d -o 10001 -g 10001 /var/lib/dio
USER 10001:10001
# A dio.yaml mounted here is found without a flag.
WORKDIR /etc/dio
ENV DIO_HOST=0.0.0.0 STATE_DIRECTORY=/var/lib/dio
# Named clients' usage and owners.
VOLUME /var/lib/dio
EXPOSE 8085
ENTRYPOINT ["dio"]
CMD ["serve"]
