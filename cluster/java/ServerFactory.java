package org.apache.beam.sdk.fn.server;

import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.apache.beam.model.pipeline.v1.Endpoints.ApiServiceDescriptor;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.BindableService;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.Server;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ServerInterceptors;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.netty.NettyServerBuilder;

/**
 * Goes before Beam's class of this name on the class path. Beam's listens on every interface,
 * whatever host it is given, and a job server runs any code that it is sent. This one is the same
 * on loopback only.
 */
public class ServerFactory {
  private static final String HOST = "127.0.0.1";

  private Supplier<Integer> ports = () -> 0;

  public static ServerFactory createDefault() {
    return new ServerFactory();
  }

  public static ServerFactory createWithPortSupplier(Supplier<Integer> ports) {
    ServerFactory factory = new ServerFactory();
    factory.ports = ports;
    return factory;
  }

  public Server allocateAddressAndCreate(
      List<BindableService> services, ApiServiceDescriptor.Builder address) throws IOException {
    Server server = listen(services, ports.get());
    address.setUrl(HOST + ":" + server.getPort());
    return server;
  }

  public Server create(List<BindableService> services, ApiServiceDescriptor address)
      throws IOException {
    String url = address.getUrl();
    return listen(services, Integer.parseInt(url.substring(url.lastIndexOf(':') + 1)));
  }

  private static Server listen(List<BindableService> services, int port) throws IOException {
    NettyServerBuilder builder = NettyServerBuilder.forAddress(new InetSocketAddress(HOST, port));
    builder.maxInboundMessageSize(Integer.MAX_VALUE).permitKeepAliveTime(10, TimeUnit.SECONDS);
    for (BindableService service : services) {
      builder.addService(
          ServerInterceptors.intercept(service, GrpcContextHeaderAccessorProvider.interceptor()));
    }
    return builder.build().start();
  }
}
