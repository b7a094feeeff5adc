# docker build -t paceline .
# docker run --read-only -v paceline:/state -p 8429:8429 -p 8430:8430 -e PACELINE_ADMIN_TOKEN paceline
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin paceline

FROM debian:bookworm-slim
RUN install --directory --owner 65532 --group 65532 --mode 0700 /state
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/paceline /usr/local/bin/
USER 65532:65532
# It writes nowhere else, so the root can be read-only.
VOLUME /state
ENV PACELINE_STATE_DIR=/state PACELINE_LISTEN=0.0.0.0:8429 PACELINE_ADMIN=0.0.0.0:8430
EXPOSE 8429 8430
ENTRYPOINT ["paceline"]
CMD ["serve"]
