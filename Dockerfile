# One static program, on an empty image. It builds for the platform that it runs on.
FROM rust:1.95-alpine AS build
RUN apk add --no-cache ca-certificates musl-dev
WORKDIR /source
COPY . .
# Without the demo, so that the controller carries no downloader and starts no servers.
RUN cargo build --release --locked --no-default-features --bin karpenter-capi

# For `docker build --target program --output FOLDER .`
FROM scratch AS program
COPY --from=build /source/target/release/karpenter-capi /karpenter-capi

FROM program
# For a kubeconfig without an authority of its own, and for OIDC issuers.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY LICENSE /LICENSE
USER 65532:65532
EXPOSE 8080 8081
# A program that cannot start without a C library fails the build here.
RUN ["/karpenter-capi", "--version"]
ENTRYPOINT ["/karpenter-capi"]
CMD ["run"]
