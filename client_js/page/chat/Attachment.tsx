import { useContext } from "preact/hooks";

import { download, type FilePart } from "../../src/index.ts";
import { ExternalLink } from "../markdown/Markdown.tsx";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Icon } from "../widgets/Icon.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { SessionName, storedFileUrl } from "./Stored.tsx";

/** Only a file that is in the message or in the session is shown. One that lives elsewhere is a link. */
export function Attachment({ file }: { file: FilePart }) {
  const name = file.filename ?? file.mediaType;
  const stored = storedFileUrl(file.url, useContext(SessionName));
  const url = file.url.startsWith("data:") ? file.url : stored;
  const isPicture = stored
    ? /^image\/(gif|jpeg|png|webp)$/.test(file.mediaType)
    : url?.startsWith("data:image/");
  if (isPicture) return <img class="picture" src={url} alt={name} />;
  if (file.url.startsWith("stepwire-file:")) return <Uploaded url={file.url} name={name} />;
  return (
    <span class="file">
      <Icon name="file" />
      {url ? (
        <a href={url} download={file.filename ?? ""} dir="auto">
          {name}
        </a>
      ) : (
        <ExternalLink href={file.url}>{name}</ExternalLink>
      )}
    </span>
  );
}

/** A file too large for a message, which the gateway holds. */
function Uploaded({ url, name }: { url: string; name: string }) {
  const session = useCurrentSession();
  const action = useAction();

  async function save() {
    const href = URL.createObjectURL(await download(session, url));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    URL.revokeObjectURL(href);
  }

  return (
    <>
      <button type="button" class="button file" title="Download" onClick={() => action.run(save)}>
        <Icon name="file" /> <bdi>{name}</bdi>
      </button>
      <Problem text={action.problem} />
    </>
  );
}
