// Posts files with Java's default client. tests/api/test_foreign_http.py explains the arguments.
import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;

public class Post {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int n = 0; n < args.length; n += 4) {
            var bytes = Files.readAllBytes(Path.of(args[n + 3]));
            var body = args[n + 2].equals("chunked")
                ? BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(bytes))
                : BodyPublishers.ofByteArray(bytes);
            var request = HttpRequest.newBuilder(URI.create(args[n]))
                .header("Content-Type", args[n + 1])
                .POST(body)
                .build();
            var reply = BodyHandlers.ofFile(Path.of(args[n + 3] + ".reply"));
            System.out.println(client.send(request, reply).statusCode());
        }
    }
}
