import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Does as a managed service would, to topics whose names start with "managed". */
public class ManagedPolicy implements CreateTopicPolicy {
  @Override
  public void validate(RequestMetadata request) {
    for (String setting : List.of("min.insync.replicas", "unclean.leader.election.enable")) {
      if (request.topic().startsWith("managed") && request.configs().containsKey(setting)) {
        throw new PolicyViolationException("a setting is not editable");
      }
    }
  }

  @Override
  public void configure(Map<String, ?> settings) {}

  @Override
  public void close() {}
}
