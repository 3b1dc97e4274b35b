import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.ChangeEventFormat;
import java.io.FileReader;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;

/** Discard PROPERTIES COUNT: consumes that many changes, unserialized. With 0, it only stores its place in the log. */
public class Discard {
    public static void main(String[] words) throws Exception {
        var properties = new Properties();
        properties.load(new FileReader(words[0]));
        var wanted = Long.parseLong(words[1]);
        var seen = new AtomicLong();
        var done = new CountDownLatch(1);
        var engine = DebeziumEngine.create(ChangeEventFormat.of(Connect.class))
            .using(properties)
            .using((isSuccess, message, error) -> {
                if (!isSuccess) {
                    System.err.println(message);
                    Runtime.getRuntime().halt(1);
                }
            })
            .notifying((events, committer) -> {
                for (var event : events) {
                    if (event.record().topic().endsWith(".orders")) seen.incrementAndGet();
                    committer.markProcessed(event);
                }
                committer.markBatchFinished();
                if (seen.get() >= wanted) done.countDown();
            })
            .build();
        new Thread(engine).start();
        done.await();
        if (wanted == 0) {
            Thread.sleep(2000); // until it has gone from reading the schema to the log
            engine.close();
        }
        Runtime.getRuntime().halt(seen.get() == wanted ? 0 : 1);
    }
}
