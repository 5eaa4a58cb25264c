import org.apache.beam.runners.flink.FlinkJobServerDriver;
import org.apache.beam.sdk.expansion.service.ExpansionServer;
import org.apache.beam.sdk.expansion.service.ExpansionService;

/**
 * Beam's job server and the Kafka connector's expansion service, in one JVM. The expansion
 * service's own main method listens on every interface, and this one on loopback only.
 *
 * <p>Arguments: Flink's address, the job port, the expansion port, a scratch folder, a small jar.
 */
public class JobServer {
  public static void main(String[] args) throws Exception {
    String host = "127.0.0.1";
    String smallJar = args[4];
    // Beam uploads the class path with every job. This cluster already has all of it.
    System.setProperty("java.class.path", smallJar);

    String[] expansionOptions = {
      "--defaultEnvironmentType=EMBEDDED",
      "--experiments=use_deprecated_read",
      "--filesToStage=" + smallJar
    };
    ExpansionServer.create(new ExpansionService(expansionOptions), host, Integer.parseInt(args[2]));
    FlinkJobServerDriver.main(
        new String[] {
          "--flink-master=" + args[0],
          "--job-host=" + host,
          "--job-port=" + args[1],
          "--artifact-port=0",
          "--expansion-port=0",
          "--artifacts-dir=" + args[3]
        });
  }
}
