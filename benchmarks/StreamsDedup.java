import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.WindowStore;

/**
 * Kafka Streams as a side of benchmarks.kafka: SERVERS SOURCE SINK FOLDER LATENESS memory|rocksdb.
 *
 * <p>It does the least that the workload allows: no repartition, a parser that stops at the id, and one point
 * read at the record's own timestamp.
 */
public class StreamsDedup extends ContextualProcessor<byte[], byte[], byte[], byte[]> {
  private static final JsonFactory JSON = new JsonFactory();
  private static final byte[] SEEN = {1};
  private WindowStore<String, byte[]> seen;

  @Override
  public void init(ProcessorContext<byte[], byte[]> context) {
    super.init(context);
    seen = context.getStateStore("seen");
  }

  @Override
  public void process(Record<byte[], byte[]> record) {
    String id = idOf(record.value());
    if (seen.fetch(id, record.timestamp()) == null) {
      seen.put(id, SEEN, record.timestamp());
      context().forward(record);
    }
  }

  private static String idOf(byte[] value) {
    try (JsonParser parser = JSON.createParser(value)) {
      parser.nextToken();
      for (String name; (name = parser.nextFieldName()) != null; parser.skipChildren()) {
        parser.nextToken();
        if (name.equals("id")) {
          return parser.getText();
        }
      }
      throw new IOException("a record has no id");
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  public static void main(String[] args) {
    Duration held = Duration.ofSeconds(Long.parseLong(args[4]));
    var store =
        args[5].equals("memory")
            ? Stores.inMemoryWindowStore("seen", held, Duration.ofMillis(1), false)
            : Stores.persistentWindowStore("seen", held, Duration.ofMillis(1), false);
    var bytes = Serdes.ByteArray();
    Topology topology =
        new Topology()
            .addSource("in", bytes.deserializer(), bytes.deserializer(), args[1])
            .addProcessor("dedup", StreamsDedup::new, "in")
            .addStateStore(Stores.windowStoreBuilder(store, Serdes.String(), bytes), "dedup")
            .addSink("out", args[2], bytes.serializer(), bytes.serializer(), "dedup");

    Properties settings = new Properties();
    settings.put("bootstrap.servers", args[0]);
    settings.put("application.id", args[2]);
    settings.put("state.dir", args[3]);
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("commit.interval.ms", "1000");
    settings.put("consumer.max.poll.records", "10000");
    settings.put("consumer.max.partition.fetch.bytes", "4194304");
    settings.put("producer.compression.type", "lz4");
    settings.put("producer.batch.size", "262144");
    settings.put("producer.linger.ms", "100");
    new KafkaStreams(topology, settings).start();
  }
}
