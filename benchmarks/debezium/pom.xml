<!-- The libraries of Debezium's embedded engine, for run_changes.py. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tapgate</groupId>
  <artifactId>debezium-peer</artifactId>
  <version>1</version>
  <properties>
    <debezium>3.1.3.Final</debezium>
  </properties>
  <dependencies>
    <dependency><groupId>io.debezium</groupId><artifactId>debezium-embedded</artifactId><version>${debezium}</version></dependency>
    <dependency><groupId>io.debezium</groupId><artifactId>debezium-connector-postgres</artifactId><version>${debezium}</version></dependency>
    <dependency><groupId>io.debezium</groupId><artifactId>debezium-connector-mysql</artifactId><version>${debezium}</version></dependency>
  </dependencies>
</project>
